"""Small kernels that each execute one instruction, with inputs for them and what each model predicts.

Matrix operands are normal, spread over up to 25 octaves, cancelling against the accumulator, or drawn from the format's
boundaries, infinities and NaNs included. Scalar probes take each function's usual range, values next to rounding ties,
boundaries, and random bits.
"""
