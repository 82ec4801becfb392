"""Golden sets: making them from a grid, and replaying them (docs/gate-your-changes.md)."""
