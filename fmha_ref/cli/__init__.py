"""The command line: one small module for each command. Each imports its heavy layers only when it runs."""

from fmha_ref.cli.app import main

__all__ = ["main"]
