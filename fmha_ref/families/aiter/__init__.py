"""AITER's Python layer, which chooses between its assembly kernels and CK Tile for each call."""
