"""The Python interface. `fmha_ref` exports all of it that is public."""
