"""Runs any kernel: code objects, compilers, launch plans, real devices, the emulator, and probes of instructions."""
