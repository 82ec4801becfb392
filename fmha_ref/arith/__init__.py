"""The bits of one instruction: formats, casts, matrix cores and special functions."""
