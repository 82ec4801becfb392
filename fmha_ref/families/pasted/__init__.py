"""Pasted command lines of upstream's test programs. Each family reads the flags of its own programs."""
