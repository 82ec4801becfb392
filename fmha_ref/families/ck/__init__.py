"""CK Tile's fused attention. Start at family.py, which calls the rest in this order.

1. releases.py and options.py say what a spec may choose.
2. forward_dispatch.py and backward_dispatch.py pick an instance (instances.py) from the tile tables (tables/).
   With paged KV, paged_dispatch.py first picks one of three kernels.
3. model_forward.py and model_backward.py fill in the pipeline records of `tiles` for that instance.
   split_kv.py and paged_kv.py turn a forward into one that splits its keys, or reads them through a table.
4. defects.py lists the known faults that the problem reaches.

plans/ builds and launches the real kernels, pasted.py reads the example programs' command lines, and rocm_ck/ is a
second family over the same kernels. SOURCES.md names the upstream commits.
"""
