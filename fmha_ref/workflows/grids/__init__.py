"""Grids: many problems from one TOML file (docs/goldens.md)."""
