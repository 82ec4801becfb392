"""A tiny tree with the interface of a 2026 CK checkout. Its kernels do nothing, and take the whole argument struct.

The members are those of ROCm/rocm-libraries: fmha_fwd.hpp at 00e4a6609e71, and fmha_bwd.hpp at 0b85deea1022.
"""

import numpy as np


def _strides(tensors, with_rows=""):
    names = [f"{kind}_{name}" for name in tensors.split() for kind in ("nhead_stride", "batch_stride")]
    return names + [f"stride_{name}" for name in with_rows.split()]


def _members(pointers, integers, strides, floats):
    kinds = (
        ([f"{name}_ptr" for name in pointers.split()], "u8"),
        (integers.split() + strides, "i4"),
        (floats.split(), "f4"),
    )
    return np.dtype([(name, kind) for names, kind in kinds for name in names], align=True)


_GROUP = "seqstart_q seqstart_k seqlen_q seqlen_k cu_seqlen_q cu_seqlen_k"
_SIZES = (
    "seqlen_q seqlen_k batch max_seqlen_q hdim_q hdim_v nhead_q nhead_k window_size_left window_size_right mask_type"
)
_FORWARD, _BACKWARD = "q k v bias randval o q_descale k_descale v_descale", "q k v bias o randval do dq dk dv dbias"
ARGUMENTS = {
    "fwd": _members(
        f"q k v bias q_descale k_descale v_descale rand_val lse o {_GROUP} block_scale_seqstart_q "
        "block_scale_seqstart_k seqstart_v_scale sink",
        f"{_SIZES} num_head_q_total head_start sink_size min_seqlen_q block_scale_size_q block_scale_size_kv s_randval",
        _strides(f"{_FORWARD} lse", _FORWARD),
        "scale_s logits_soft_cap p_drop",
    ),
    "bwd": _members(
        f"q k v bias o lse do d rand_val dq dk dv dbias workspace sink d_sink {_GROUP}",
        f"{_SIZES} max_seqlen_k",
        _strides(f"{_BACKWARD} lsed", _BACKWARD),
        "scale p_drop p_undrop",
    ),
}
_C_TYPES = {"u": "void*", "i": "int", "f": "float"}

_HEADER = """#include <variant>
struct fmha_PASS_args
{
    MEMBERS
    std::variant<std::pair<uint64_t, uint64_t>, std::pair<const void*, const void*>>
        drop_seed_offset; // a comment; with a semicolon
};
inline int get_num_cus() {
    hipDeviceProp_t properties;
    hipGetDeviceProperties(&properties, 0);
    return properties.multiProcessorCount;
}
struct Mock {
    static int DqAccHdim(int hdim) { return (hdim + 63) / 64 * 64; }
    static size_t GetWorkspaceHostSize(int) { return 4096; }
    static size_t PrepareWorkspaceHost(void* to, int batch, int hdim, int heads, int rows, int,
                                       const int* starts, const int*) {
        if (heads == 13) throw std::runtime_error("unlucky");
        int* scratch = new int[2]{get_num_cus(), starts ? starts[1] : -1};
        __builtin_memcpy(to, scratch, 8);
        delete[] scratch;
        return size_t{4} * (starts ? 1 : batch) * heads * rows * hdim;
    }
};
#define MAKER(stage) template <class K> auto fmha_##stage##_create_kargs_and_grids(fmha_PASS_args a) { \\
    return std::pair{a, dim3(get_num_cus(), a.nhead_q, a.batch)}; }
MAKER(fwd) MAKER(bwd_dot_do_o) MAKER(bwd_dq_dk_dv) MAKER(bwd_convert_dq)
template <class K> auto fmha_fwd_v3_create_kargs_and_grids(fmha_PASS_args a) {
    return std::pair{a, dim3(a.nhead_q, a.batch, 1)};
}
"""
_GENERATOR = '''import argparse, pathlib
parser = argparse.ArgumentParser()
for option in ("--targets", "--api", "--receipt", "--optdim", "--filter", "--output_dir"):
    parser.add_argument(option, required=True)
given = parser.parse_args()
name = given.filter.strip("*@")
pathlib.Path(given.output_dir, name + "_gfx11.cpp").write_text("""#include "fmha_PASS.hpp"
__global__ void kentry(fmha_PASS_args) {}
__global__ void DqAccPrezeroKernel(void*) {}
using fmha_kernel = Mock;
""".replace("PASS", given.api))
'''


def write_mock_ck(root, extra_member=""):
    example = root / "projects/composablekernel/example/ck_tile/01_fmha"
    example.mkdir(parents=True, exist_ok=True)
    (example / "generate.py").write_text(_GENERATOR)
    for pass_, layout in ARGUMENTS.items():
        members = "".join(f"{_C_TYPES[layout[name].kind]} {name};\n" for name in layout.names) + extra_member
        (example / f"fmha_{pass_}.hpp").write_text(_HEADER.replace("MEMBERS", members).replace("PASS", pass_))
    return root


def unpack(launch, bases):
    layout = ARGUMENTS["fwd" if launch.stage == "forward" else "bwd"]
    return dict(zip(layout.names, np.frombuffer(launch.arguments(bases), layout, 1)[0].tolist(), strict=True))
