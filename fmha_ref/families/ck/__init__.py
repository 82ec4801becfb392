"""CK Tile FMHA."""
