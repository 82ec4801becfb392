"""A generated split-KV file holds several kernels, among which its host code chooses. A build here holds one."""

from fmha_ref.families.ck.instances import ForwardInstance
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.problem import Problem

_END_OF_TEMPLATE = "} // anonymous namespace"
_ENDING = """
using fmha_kernel = instance<{arguments}>::fmha_kernel;
void fmha_launch(const ck_tile::stream_config& s, fmha_fwd_splitkv_args a) {{ instance<{arguments}>::run(s, a); }}
__device__ float __ocml_exp_f32(float x) {{ return __builtin_expf(x); }}  // as ROCm's device library defines it
#endif
"""


def template_arguments(instance: ForwardInstance, problem: Problem) -> dict[str, str]:
    """By stage, as the host code would choose them."""
    uneven = problem.varlen or problem.max_seqlen_k % (instance.splits * instance.bn0) != 0
    plain = instance.hdim_q == 128 and instance.bias == "none" and not instance.mask
    heads_as_rows = plain and problem.host_seqlen_q == 1 and problem.group > 1
    log2_splits = max((instance.splits - 1).bit_length(), 3)
    return {"forward": f"{uneven}, {heads_as_rows}".lower(), "combine": str(log2_splits)}


def one_kernel(source: str, arguments: str) -> str:
    template, found, _ = source.partition(_END_OF_TEMPLATE)
    if not found:
        raise BadInput("this CK generates its split-KV kernels in a form that is not known here")
    return template + found + _ENDING.format(arguments=arguments)
