"""AITER's hand-written assembly kernels, behind its C++ dispatcher."""
