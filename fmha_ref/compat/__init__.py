"""Drop-ins for the attention of `flash_attn`, `aiter` and `torch`, on a CPU (docs/reference/interface.md)."""
