"""Where compiled code and downloaded kernels are kept."""

import os
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    """`$FMHA_REF_CACHE`, or the user's cache folder. Deleting it loses nothing but time."""
    return Path(os.environ.get("FMHA_REF_CACHE") or platformdirs.user_cache_dir("fmha-ref"))
