"""CK Tile kernels: generated, built and given their arguments by CK's own code."""
