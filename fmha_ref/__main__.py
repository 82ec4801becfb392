"""`python -m fmha_ref` runs the command line."""

from fmha_ref.cli import main

main()
