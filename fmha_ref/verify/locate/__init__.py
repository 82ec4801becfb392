"""Where outputs are wrong, in the kernel's terms."""
