"""Sweeps: a grid through a backend, here or on a cluster (docs/gate-your-changes.md)."""
