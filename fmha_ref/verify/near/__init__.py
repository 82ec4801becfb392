"""`near`: whether the last bits of float32 arithmetic explain a difference. A `near` run still fails by default."""
