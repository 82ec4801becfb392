"""Real kernels: code objects, launch plans, builds, and the devices that run them."""
