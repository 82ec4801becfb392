"""AITER's v3 assembly kernels: their argument layouts and their launches."""
