"""Which other build, or which neighbouring problem, gives a dump's bits."""
