"""Drop-ins for `flash_attn` and `aiter`: their functions, with autograd, on a CPU (docs/reference/interface.md)."""
