"""What the hosts of flash-attention and AITER both do with a table of pages."""

from fmha_ref.compat.call import Keywords, Tensor, torch
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NoKernel
from fmha_ref.problem.paging import HOST_PAGE_STEP


def check_int32(name: str, x: Tensor, axes: int) -> Tensor:
    """The tensor, if it is as upstream takes its tables and lengths."""
    if not isinstance(x, Tensor) or x.dtype != torch.int32 or x.ndim != axes:
        found = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
        raise BadInput(f"{name} is {found}; upstream takes it only as torch.int32 with {axes} axes")
    return x


def table_options(spec: Spec, block_table: Tensor, k: Tensor, options: Keywords) -> Keywords:
    """The options of a call of the split-KV forward through this table."""
    check_int32("block_table", block_table, 2)
    if k.ndim != 4:
        raise BadInput(f"k has shape {list(k.shape)}; with block_table it must be [pages, page_size, kv_heads, dim]")
    if spec.family == "ck_tile" and k.shape[1] % HOST_PAGE_STEP:
        raise NoKernel(f"this function takes only pages of a multiple of {HOST_PAGE_STEP} keys, not of {k.shape[1]}")
    if options["dropout_p"]:
        raise NoKernel("upstream takes no dropout with block_table")
    return options | {"block_table": block_table}


def on_paged_kernel(spec: Spec, kernel: str) -> Spec:
    """The spec with the one of CK's paged kernels that the host calls. Any other family has no such choice."""
    return spec.with_options(paged=kernel) if spec.family == "ck_tile" else spec
