"""Matrix cores: the bits of MFMA, WMMA and mma instructions, and GEMMs made of them."""
