"""FlashAttention-2 as built into PyTorch, on sm90."""
