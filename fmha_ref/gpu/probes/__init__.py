"""Small kernels that each execute one instruction, with inputs for them and what each model predicts."""
