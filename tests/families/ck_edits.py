"""Checkouts of CK for tests: copies of the wheel's tree, and edits that bring upstream's bugs into them."""

import shutil

from fmha_ref.families.plans.wheel import CK_IN_WHEEL, wheel_aiter
from tests.families.aiter_edits import edit

EXAMPLE = "example/ck_tile/01_fmha"
FORWARD_GENERATOR = f"{EXAMPLE}/codegen/ops/fmha_fwd.py"
BACKWARD_KERNEL = "include/ck_tile/ops/fmha/kernel/fmha_bwd_kernel.hpp"
QR_ASYNC = "include/ck_tile/ops/fmha/pipeline/block_fmha_pipeline_qr_ks_vs_async.hpp"
BACKWARD_IGLP = "include/ck_tile/ops/fmha/pipeline/block_fmha_bwd_dq_dk_dv_pipeline_kr_ktr_vr_iglp.hpp"


def copy_of_ck(root):
    return shutil.copytree(wheel_aiter() / CK_IN_WHEEL, root)


def lose_an_architecture(root):
    edit(root / FORWARD_GENERATOR, 'if target.startswith("gfx12"):', 'if target.startswith("gfx13"):')


def shorten_the_grid(root):
    edit(root / BACKWARD_KERNEL, "ceil(seqlen_k_, FmhaPipeline::kN0),", "ceil(seqlen_k_, 2 * FmhaPipeline::kN0),")


def turn_buffer_atomics_off(root):
    edit(root / "include/ck_tile/core/config.hpp", "BUFFER_ATOMIC_ADD_FLOAT 1", "BUFFER_ATOMIC_ADD_FLOAT 0")


def drop_a_pad_variant(root):
    """That for whole key tiles, which the one that pads the keys does not take."""
    lines = (root / FORWARD_GENERATOR).read_text().splitlines(keepends=True)
    kept = [line for line in lines if '"qr_async", "row", "t", "f", "t", "t"' not in line]
    assert len(kept) == len(lines) - 1
    (root / FORWARD_GENERATOR).write_text("".join(kept))


def weaken_the_rescale(root):
    edit(root / QR_ASYNC, "o_acc(i_j_idx) *= tmp;", "o_acc(i_j_idx) *= tmp * tmp;")


def add_comments(root):
    for file, mark in ((FORWARD_GENERATOR, "#"), (QR_ASYNC, "//"), (BACKWARD_KERNEL, "//")):
        (root / file).write_text(f"{mark} a remark\n\n" + (root / file).read_text())
