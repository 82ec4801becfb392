"""The same arithmetic on a GPU, as Triton kernels that are traced from the code that the CPU runs.

The kernels use only IEEE 754's basic operations and integers, so any vendor's GPU can model any other's. Importing a
module of this package needs torch and Triton, except for `source.py` and `errors.py`.
"""
