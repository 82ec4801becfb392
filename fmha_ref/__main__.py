"""The process that `fmha-ref` and `python -m fmha_ref` start."""

import atexit
import gc
import sys

from fmha_ref import cli

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Python's 700 searches the imported modules for garbage again and again


def main() -> None:
    """Run the process's command line. `emulate` runs the user's script, so it leaves the interpreter as it is."""
    if sys.argv[1:2] != ["emulate"]:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)  # The system frees the modules faster than a last collection does.
    cli.main()


if __name__ == "__main__":
    main()
