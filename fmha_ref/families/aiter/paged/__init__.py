"""AITER's assembly for paged decode and MLA: hsa/ARCH/pa, mla and mla_v4. It has launch plans, and no model."""
