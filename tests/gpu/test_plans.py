"""Launch plans and their sources. What the kernels then compute is tested with the emulator and the hip backend."""

import struct
from dataclasses import replace

import numpy as np
import pytest

from fmha_ref.backends.interface import kernel_of
from fmha_ref.families.ck.plans.marks import BACKWARD_KERNEL
from fmha_ref.families.plans.planner import make_plan
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.plans.stages import PlanRequest
from fmha_ref.families.registry import family_named
from fmha_ref.gpu.compiler import CompileError, compile_kernel
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled, Unavailable
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.workflows.recipe import Recipe
from tests.gpu.mock_ck import unpack, write_mock_ck

pytestmark = pytest.mark.kernels
pytest.importorskip("ziglang")

CK = "ck_tile:gfx942,version=2025"


def plan_for(spec, direction, sources=None, placement=None, **fields):
    shape = {"heads": 4, "kv_heads": 2, "seqlen_q": 200, "seqlen_k": 300, "hdim": 64, "dtype": "bf16"}
    case = Recipe(make_problem(**shape | fields), direction, spec, placement=placement or Placement()).case()
    return make_plan(kernel_of(case), direction, case, sources)


def taking(size, arch="gfx942", name="kernel"):
    """Stands in for a real object, which would take half a minute to build."""
    return compile_kernel(f'struct Args {{ char x[{size}]; }}; extern "C" __global__ void {name}(Args) {{}}', arch)


def standing_in(arch="gfx942", **sizes):
    return Sources(code_objects=tuple(f"{stage}={taking(size, arch)}" for stage, size in sizes.items()))


def test_ck_packs_its_forward_for_any_addresses():
    plan = plan_for(CK, "forward", standing_in(forward=144), batch=3, softmax_scale=0.5)
    (launch,) = plan.launches
    assert (launch.grid, launch.axes) == ((4, 2, 3), ("head", "tile", "batch"))
    elsewhere = {name: 0x7F00_0000_0000 + 0x1000 * n for n, name in enumerate(plan.bases)}
    for bases in (plan.bases, elsewhere):
        *pointers, sq, sk, dq, dv, heads, group, scale = struct.unpack_from("<4Q6if", launch.arguments(bases))
        assert pointers == [bases[name] for name in "qkvo"]
        assert (sq, sk, dq, dv, heads, group, scale) == (200, 300, 64, 64, 4, 2, np.float32(0.5 * np.log2(np.e)))


def test_padded_groups_turn_the_grid_and_get_tables():
    lengths = {"seqlen_q": [130, 5], "seqlen_k": [9, 9], "starts_q": [0, 160, 170], "starts_k": [0, 16, 32]}
    plan = plan_for(CK, "forward", standing_in(forward=176), mask="top_left", **lengths)
    (launch,) = plan.launches
    assert (launch.grid, launch.place_of((3, 1, 0))) == ((4, 2, 2), (0, 3, 1))
    assert plan.memory["cu_seqlens_q"].array.tolist() == [0, 160, 170]
    tables = [plan.bases[name] for name in ("cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k")]
    assert list(struct.unpack("<6Q", launch.arguments(plan.bases)[-48:])) == [*tables, 0, 0]
    assert sorted(plan.results()) == ["lse", "o"]


def test_a_feature_that_the_plans_do_not_list_is_refused():
    plans = replace(family_named("ck_tile").plans, features=("varlen",))
    request = PlanRequest("gfx942", "forward", make_problem(softcap=5.0), {}, Sources())
    with pytest.raises(NotModelled, match="do not pass softcap on"):
        plans.find(request, None)


def test_rocm_ck_launches_the_grid_of_its_own_host():
    sources = standing_in(dot_do_o=72, dq_dk_dv=200, convert_dq=56)
    plan = plan_for("rocm_ck:gfx942,version=2025,host_block_n0=256", "backward", sources)
    assert [launch.grid for launch in plan.launches] == [(4, 4, 1), (2, 4, 1), (4, 4, 1)]


def test_rocm_ck_s_own_object_gets_its_slots():
    sources = standing_in(dot_do_o=72, dq_dk_dv=1552, convert_dq=56)
    plan = plan_for("rocm_ck:gfx942,version=2025", "backward", sources, batch=3, softmax_scale=0.5)
    packed = plan.launches[1].arguments(plan.bases)
    slots = [struct.unpack_from("<Q6i6q", packed, 80 * n) for n in range(16)]
    names = ("q", "k", "v", "lse", "do", "d", "dq_acc", "dk", "dv")
    assert [slot[0] for slot in slots] == [plan.bases[name] for name in names] + [0] * 7
    assert (slots[0][1:3], slots[0][7:10]) == ((200, 64), (256, 64, 200 * 256))
    assert (slots[1][1:3], slots[1][7:10]) == ((300, 64), (128, 64, 300 * 128))
    assert slots[3][7:9] == (200, 800)
    assert struct.unpack_from("<f4xf4xi4xi", packed, 1280) == (0.5, np.float32(0.5 * np.log2(np.e)), 4, 2)


def test_the_short_q_backward_of_gfx950_has_two_stages():
    sources = standing_in("gfx950", dot_do_o=72, dq_dk_dv=200)
    plan = plan_for("ck_tile:gfx950,version=2025", "backward", sources, seqlen_q=20)
    assert [(launch.stage, launch.grid) for launch in plan.launches] == [
        ("dot_do_o", (1, 4, 1)),
        ("dq_dk_dv", (1, 4, 1)),
    ]
    assert struct.unpack_from("<Q", plan.launches[1].arguments(plan.bases), 48) == (plan.bases["dq"],)
    with pytest.raises(BadInput, match="no convert_dq stage"):
        plan_for(
            "ck_tile:gfx950,version=2025",
            "backward",
            replace(sources, code_objects=(*sources.code_objects, "convert_dq=x")),
            seqlen_q=20,
        )


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        (lambda: [taking(160)], "takes 160 bytes of arguments, but the forward stage of this kernel spec passes 144"),
        (lambda: [taking(144, "gfx950")], "is built for gfx950, but the kernel spec names gfx942"),
        (lambda: [f"{taking(144)}@other"], "has no kernel other. It holds: kernel"),
        (lambda: [taking(144), f"forward={taking(144)}"], "two code objects are given"),
        (lambda: [f"odo={taking(144)}"], "names the stage 'odo'"),
        (lambda: ["absent.co"], "cannot read the code object absent.co"),
    ],
)
def test_a_wrong_code_object_is_refused(objects, message):
    with pytest.raises(BadInput, match=message):
        plan_for(CK, "forward", Sources(code_objects=tuple(map(str, objects()))))


def test_a_stride_that_ck_cannot_hold_wraps_as_in_a_caller():
    def arguments(batch_stride):
        placement = Placement({"q": Place(strides=(batch_stride, 256, 64, 1))})
        plan = plan_for(CK, "forward", standing_in(forward=144), placement, batch=2)
        return plan.launches[0].pack({name: x.allocation.base for name, x in plan.memory.tensors.items()})

    assert (-(2**31) + 2**20).to_bytes(4, "little", signed=True) in arguments(2**31 + 2**20)


@pytest.mark.parametrize(
    ("spec", "sources", "error", "message"),
    [
        ("ck_tile:gfx942", Sources(), Unavailable, "--ck-root, or add version=2025"),
        ("aiter_v3:gfx1250", Sources(), Unavailable, "--aiter-root"),
        (CK, Sources(ck_root="."), BadInput, "holds no example/ck_tile/01_fmha/generate.py"),
        ("aiter_v3:gfx1250", Sources(aiter_root="."), BadInput, "holds no hsa"),
        (f"{CK},pad=ffff", Sources(), NoKernel, "has no instance fmha_fwd_d128"),
        ("flash_attn_2:sm90", Sources(), NotModelled, "the torch backend"),
    ],
)
def test_where_no_kernel_can_be_had(spec, sources, error, message):
    with pytest.raises(error, match=message):
        plan_for(spec, "forward", sources, hdim=128, seqlen_q=256, seqlen_k=256)


def test_the_compiler_says_what_is_wrong():
    with pytest.raises(CompileError, match="undeclared identifier 'nothing'"):
        compile_kernel("__global__ void k() { nothing(); }", "gfx1100")
    with pytest.raises(CompileError, match="invalid instruction"):
        compile_kernel("v_nothing v0", "gfx942", "assembly")
    with pytest.raises(BadInput, match="sm90 is not an AMD GPU target"):
        compile_kernel("", "sm90")


@pytest.fixture
def checkout(tmp_path):
    return Sources(ck_root=write_mock_ck(tmp_path))


def test_a_2026_backward_gets_its_workspace_in_front_of_dq_acc(checkout):
    plan = plan_for(
        "ck_tile:gfx1100,compute_units=17", "backward", checkout, seqlen_q=[30, 50], seqlen_k=[70, 5], hdim=40
    )
    workspace, dq_acc = plan.memory["workspace"], plan.memory["dq_acc"].allocation
    assert (workspace.allocation.end, dq_acc.size) == (dq_acc.base, 4 * 4 * 80 * 64)
    assert workspace.array.view(np.int32)[:2].tolist() == [17, 30]
    main = plan.launches[1]
    assert ("kentry" in main.kernel, main.grid, plan.notes) == (True, (17, 4, 2), ())
    given = unpack(main, plan.bases)
    assert (given["workspace_ptr"], given["seqstart_k_ptr"]) == (plan.bases["workspace"], plan.bases["cu_seqlens_k"])
    assert (given["max_seqlen_k"], given["stride_dk"], given["nhead_stride_lsed"], given["p_undrop"]) == (
        70,
        160,
        80,
        1,
    )
    with pytest.raises(BadInput, match=r"host code .* refused this problem"):
        plan_for(
            "ck_tile:gfx1100", "backward", checkout, seqlen_q=[30, 50], seqlen_k=[70, 5], hdim=40, heads=13, kv_heads=13
        )
    with pytest.raises(BadInput, match=r"takes fp8's scales otherwise .* Give descales=loaded"):
        plan_for(CK, "forward", checkout, dtype="fp8", hdim=128)


def test_a_persistent_worker_owns_every_head_that_it_has_a_job_in(checkout):
    """Each worker takes four key tiles. Workgroups 0 and 8 share a die, so they are the first two workers."""
    kernel = checkout.ck_root / "projects/composablekernel" / BACKWARD_KERNEL
    kernel.parent.mkdir(parents=True)
    kernel.write_text("bool kUsePersistent = true; int NUM_XCDS;")
    lengths = {"seqlen_q": [32] * 4, "seqlen_k": [384, 384, 384, 896]}
    plan = plan_for("ck_tile:gfx942,version=2026,compute_units=16", "backward", checkout, deterministic=True, **lengths)
    head, batch = np.divmod(np.arange(16), 4)[::-1]

    def owned(workgroup):
        share = plan.owners.share("dq_dk_dv", (workgroup, 0, 0), plan.memory["dk"], plan.bases["dk"])
        return np.flatnonzero(share.owns({"head": head, "batch": batch})).tolist()

    assert [owned(workgroup) for workgroup in (0, 8, 1, 9, 15)] == [[0, 1], [1, 2], [2, 3], [4, 5], [15]]


def test_a_2026_forward_takes_block_scales_and_an_edit_is_seen(checkout):
    fields = {"dtype": "mxfp8", "hdim": 128, "seqlen_q": [30, 50], "seqlen_k": [70, 5]}
    plan = plan_for("ck_tile:gfx950", "forward", checkout, **fields)
    given = unpack(plan.launches[0], plan.bases)
    assert [given[f"{name}_descale_ptr"] for name in "qkv"] == [plan.bases[f"{name}_scale"] for name in "qkv"]
    assert (given["stride_q_descale"], given["nhead_stride_q_descale"]) == (16, 4)
    assert (given["stride_v"], given["stride_v_descale"]) == tuple(
        plan.memory[name].layout.stride("column") for name in ("v", "v_scale")
    )
    assert given["seqstart_v_scale_ptr"] == plan.bases["cu_v_scale"]
    assert (plan.memory["cu_v_scale"].array.tolist(), plan.notes) == ([0, 3, 4], ())

    write_mock_ck(checkout.ck_root, extra_member="long novelty = 7;")
    assert "left at their defaults: novelty" in plan_for("ck_tile:gfx950", "forward", checkout, **fields).notes[0]


def test_the_fp8_forward_of_gfx950_has_its_own_host_function(checkout):
    (launch,) = plan_for("ck_tile:gfx950", "forward", checkout, dtype="fp8", hdim=128, seqlen_q=[9, 9, 9]).launches
    assert (launch.grid, launch.axes, launch.remapped) == ((4, 3, 1), ("head", "batch", "tile"), False)
