"""rocm_ck: precompiled variants of CK Tile's backward, on a grid that the host computes."""
