"""Runs real AMDGPU code objects on a CPU, instruction by instruction."""
