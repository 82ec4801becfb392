"""The exact bits and addresses that a fused attention kernel should produce, on any CPU."""
