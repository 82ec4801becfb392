"""Explaining a failure: where it begins, and what would give those bits. Nothing here can change a verdict."""
