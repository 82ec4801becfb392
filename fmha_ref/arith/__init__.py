"""The bits of one instruction: formats, casts, matrix cores and special functions, and a record for each GPU.

Put direct calls of this package inside `with float_mode.ieee_mode():`, as the backends do. Otherwise a thread that
flushes subnormals gives wrong bits.
"""
