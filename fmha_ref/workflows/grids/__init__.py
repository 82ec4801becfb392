"""Grids: many problems from one TOML file (docs/gate-your-changes.md)."""
