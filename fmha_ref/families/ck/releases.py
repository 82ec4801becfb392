"""The releases of CK that are modelled. Each is a row of named behaviours, and a spec picks one with `version=`.

To add a release, copy the nearest row with `replace`, and list it in `RELEASES`. `verify` then tries it. For a
behaviour that no release has yet, add a field whose default is what the others do, and read it where it matters. If it
changes bits, declare it with `behaviour`, which makes it a spec option. A line in plans/marks.py lets `--ck-root` see
it in a tree. SOURCES.md says how each row is known.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from fmha_ref.families.ck.table_changes import TableChange
from fmha_ref.families.releases import Release, behaviour
from fmha_ref.families.spec import Spec


class GeneratorFlags(NamedTuple):
    """The flags of CK's generator that choose which instances of one pass are built. receipts.py applies them."""

    receipt: int = 0
    optdim: tuple[int, ...] = ()  # the head dims that get tiles; all of them if it is empty

    def __str__(self) -> str:
        optdim = f" --optdim {','.join(map(str, self.optdim))}" if self.optdim else ""
        return f"--receipt {self.receipt}{optdim}"


EVERYTHING = GeneratorFlags()
FLASH_ATTN_FLAGS = GeneratorFlags(2, (32, 64, 128, 256))  # of its setup.py
AITER_FLAGS = GeneratorFlags(600)  # Its Python modules divide the same instances among receipts 100 to 400.
# Those of example/ck_tile/01_fmha/CMakeLists.txt. A tree that has no tile for head dim 80 or 96 leaves it out.
EXAMPLE_FORWARD_FLAGS = GeneratorFlags(0, (32, 64, 80, 128, 256))
EXAMPLE_BACKWARD_FLAGS = GeneratorFlags(3, (32, 64, 96, 128, 256))


class RunnerBehaviour(NamedTuple):
    """How the example runners make their inputs and their reference. None of it is in a kernel."""

    shares_seed: bool = False  # Every tensor is filled from -seed itself, and the lengths of group mode from no seed.
    fills_with_minstd: bool = False  # Uniform floats come from `minstd_rand`, and not from `mt19937`.
    has_native_bf16_cast: bool = False  # With HIP 7, host code rounds bf16 to nearest even whatever the build's flags.
    scales_dropout_last: bool = False  # The reference's gradients take 1 / (1 - p) after their sums.
    keeps_fp8_p_in_float: bool = False  # Without dropout, the reference does not cast P to fp8.
    has_small_sinks: bool = False  # Sink logits are uniform from -1 to 1. The earlier ones are not known.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CkRelease(Release):
    """What differs between releases of CK. The defaults are those of November 2025. Code never asks for the name."""

    in_wheel: bool = False  # The pinned amd-aiter wheel holds its sources, so that real kernels need no checkout.
    inferred: bool = False  # No tree of it was read. Its behaviours follow from the dates of upstream's changes.
    runner: RunnerBehaviour = RunnerBehaviour(has_native_bf16_cast=True)  # noqa: RUF009 - It is a tuple.

    # The generator and the dispatcher
    tables: str = "2025.11"  # the folder under tables/ that lists its tiles
    table_changes: TableChange = TableChange.NONE  # which rows of that folder it has
    forward_flags: GeneratorFlags = EVERYTHING
    backward_flags: GeneratorFlags = EVERYTHING
    instance_lists: tuple[str, ...] = ("shipped",)  # the values that `instances=` may have
    async_needs_whole_vectors: bool = True  # A padded `qr_async` takes only head dims that are a multiple of 16 bytes.
    unpadded_qr_needs_keys: bool = True  # Without skpad, `qr` does not take a seqlen_k of 0.
    # dq_dk_dv has spad and skpad flags, and has no form for head dims that are a multiple of 8.
    backward_pads_lengths: bool = behaviour(False, "pads_lengths_backward", "backward")
    early_names: bool = False  # No name says `trload`. dq_dk_dv's gives its pipeline, and dot_do_o's has no tile.
    short_backward_names: bool = False  # `_ntl` and `dropout_w16` for `_ntrload` and `dropout_wg16`, and no `_o-1`

    # Both passes
    has_sinks: bool = False  # The forward takes sink tokens, and its instances have a flag for sinks.
    has_sink_logits: bool = False
    has_sink_gradient: bool = False
    lacks_lds_barriers: bool = False  # `kr_ktr_vr_iglp` has a race in its last tile, and `qr` one in its dropout.
    skips_failed_loads: bool = False  # A load into registers that fails a coordinate test is not issued at all.
    # On these architectures, by prefix, its build rounds bf16 to nearest even (with HIP 7). Elsewhere it truncates.
    rounds_bf16_on: tuple[str, ...] = ("gfx",)

    # The forward
    # The kernel loads fp8's descale factors. Otherwise the caller folds them into scalar arguments.
    reads_descales: bool = behaviour(False, "descales", "forward", folded=False, loaded=True)
    # A row keeps its old maximum, and skips the rescale, while the new one is close.
    conditional_rescale: bool = behaviour(False, "rescale", "forward", always=False, conditional=True)
    # mxfp4 casts P to fp6 (e2m3), and not to the type of V.
    mxfp4_p_is_fp6: bool = behaviour(False, "mxfp4_p", "forward", fp4=False, fp6=True)
    clamps_fp8_p: bool = behaviour(False, "clamps_p", "forward")  # to fp8's finite range, before the cast
    truncates_fp16_p_on_gfx950: bool = behaviour(  # `qr_async` does, as it always has on gfx90a and gfx942.
        False, "fp16_p_gfx950", "forward", nearest_even=False, truncate=True
    )
    # Without a mask, `qr` gives 0 and not NaN in a row whose bias is -inf at every key.
    guards_bias_rows: bool = behaviour(False, "hidden_row", "forward", nan=False, zero=True)
    # From the tiles of the sink tokens to the window's, `qr` jumps after the first tile and `qr_async` never.
    misses_sink_jump: bool = behaviour(False, "sink_jump", "forward", right=False, faulty=True)
    # A row that sees two keys or more sees every sink token, even beyond the window's right edge.
    sink_tokens_look_ahead: bool = behaviour(False, "sink_lookahead", "forward")
    # Which splits without keys give the sink logit as their LSE. The first split with keys always counts it too.
    empty_splits_with_sink: Literal["all", "first", "lone"] = behaviour(
        "all", "split_sink", "forward", each_empty="all", twice="first", once="lone"
    )
    # The pipelines that scale the sink logit under a soft cap. In the others it stays divided by the scale.
    scales_capped_sink_in: tuple[str, ...] = behaviour(
        (), "softcap_sink", "forward", unscaled=(), scaled_in_qr=("qr",), scaled=("qr", "qr_async", "split")
    )
    async_lacks_barrier: bool = True  # `qr_async` has a race at head dims 96 and 192.

    # Batch prefill
    prefill_page_sizes: tuple[int, ...] = (1,)
    # It counts the entries of the table from the window's first tile, and so takes the keys from 0 on for that tile.
    misses_window_pages: bool = behaviour(True, "window_pages", "forward", right=False, faulty=True)
    # The keys beyond a sequence get its last entry of the table (#6932). Otherwise they get the entries that follow.
    bounds_table_reads: bool = behaviour(False, "table_reads", "forward", unbounded=False, bounded=True)
    # How a page's offset in the pool is formed:
    #   int32    in 32 bits
    #   rebased  in 64 bits if a page holds whole key tiles (#4999)
    #   int64    also for smaller pages, if the pool is above 2 GiB (#6653)
    page_offsets: Literal["int32", "rebased", "int64"] = behaviour(
        "int32", "page_offsets", "forward", int32="int32", rebased="rebased", int64="int64"
    )

    # The backward
    # The deterministic kernel has a fixed number of workers; see persistent.py.
    persistent_deterministic: bool = behaviour(False, "persistent", "backward")
    persistent_in_group_mode: bool = behaviour(True, "persistent_group", "backward")  # and not only in batch mode
    # Its generated sources round bf16 in this way, whatever `bf16_cast` says.
    backward_bf16_cast: str | None = behaviour(
        None, "bf16_cast_backward", "backward", same=None, nearest_even="nearest_even", truncate="truncate"
    )
    # dot_do_o deals a row to as many lanes as divide its vectors of 16 bytes, up to this many.
    dot_do_o_lanes: int = behaviour(1, "dot_do_o_lanes", "backward", **{str(n): n for n in (1, 2, 4, 8, 16, 32)})
    # The short-Q pipeline moves its tiles of bias and dbias down the rows, where it should move them along the keys.
    misplaces_short_q_bias: bool = behaviour(True, "short_q_bias", "backward", right=False, faulty=True)
    # In group mode the backward never stores the dK and dV of a sequence without queries.
    skips_sequences_without_queries: bool = behaviour(True, "no_queries", "backward", right=False, faulty=True)
    # Without a mask it does not test for an empty walk, and most pipelines then do one tile of rows.
    enters_empty_walk: bool = behaviour(True, "empty_walk", "backward", skipped=False, entered=True)
    tests_lse_rows: bool = False  # Loads of LSE and D test the row. Otherwise only the buffer's bound stops them.
    wide_dq_acc_offsets: bool = behaviour(False, "dq_acc_offsets", "backward", int32=False, int64=True)
    dq_acc_layout: str = "A"  # the one that its callers use: A, B or C

    @property
    def prefill_names_its_cache(self) -> bool:
        """Whether batch prefill has instances by page size, layout and kind of table. These came together."""
        return self.prefill_page_sizes != (1,)

    def __repr__(self) -> str:
        return f"CK {self.name}"


# The CK in amd-aiter 0.1.7.post2.dev18, with every instance.
CK_2025 = CkRelease(name="2025", in_wheel=True)

# ROCm/composable_kernel e8709c24, of July 2025.
FLASH_ATTN_2_8_3 = CkRelease(
    name="flash-attn-2.8.3",
    runner=RunnerBehaviour(shares_seed=True),
    tables="2025.07",
    forward_flags=FLASH_ATTN_FLAGS,
    backward_flags=FLASH_ATTN_FLAGS,
    unpadded_qr_needs_keys=False,
    backward_pads_lengths=True,
    early_names=True,
    lacks_lds_barriers=True,
    truncates_fp16_p_on_gfx950=True,
    skips_sequences_without_queries=False,
)

# The CK that AITER's tags pin, oldest first. Each row has the name of the first tag that behaves so.
AITER_0_1_7 = replace(CK_2025, name="aiter-0.1.7", forward_flags=AITER_FLAGS, backward_flags=AITER_FLAGS)
AITER_0_1_7_POST3 = replace(
    AITER_0_1_7,
    name="aiter-0.1.7.post3",
    runner=RunnerBehaviour(),
    in_wheel=False,
    inferred=True,
    table_changes=TableChange.FP8_ASYNC,
    rounds_bf16_on=("gfx950",),
    reads_descales=True,
)
AITER_0_1_8 = replace(
    AITER_0_1_7_POST3,
    name="aiter-0.1.8",
    runner=RunnerBehaviour(fills_with_minstd=True, scales_dropout_last=True),
    table_changes=AITER_0_1_7_POST3.table_changes | TableChange.D192_ALL_FEATURES,
    has_sinks=True,
    skips_failed_loads=True,
    misses_sink_jump=True,
    sink_tokens_look_ahead=True,
)
AITER_0_1_10 = replace(
    AITER_0_1_8,
    name="aiter-0.1.10",
    table_changes=AITER_0_1_8.table_changes | TableChange.D80 | TableChange.PREFILL_FP8,
    has_sink_logits=True,
    guards_bias_rows=True,
    prefill_page_sizes=(1, 128, 256, 1024),
    misses_window_pages=False,
)
AITER_0_1_10_POST1 = replace(
    AITER_0_1_10,
    name="aiter-0.1.10.post1",
    table_changes=AITER_0_1_10.table_changes | TableChange.D128_64_ROWS,
    prefill_page_sizes=(1, 16, 1024),
    wide_dq_acc_offsets=True,
    dq_acc_layout="B",
)
AITER_0_1_12 = replace(
    AITER_0_1_10_POST1,
    name="aiter-0.1.12",
    table_changes=(AITER_0_1_10_POST1.table_changes & ~TableChange.D192_ALL_FEATURES)
    | TableChange.GFX11
    | TableChange.MX
    | TableChange.D64_256_KEYS
    | TableChange.LATER_RECEIPTS
    | TableChange.PREFILL_D256,
    page_offsets="rebased",
    has_sink_gradient=True,
    rounds_bf16_on=("gfx950", "gfx12"),
    async_lacks_barrier=False,
    persistent_deterministic=True,
    persistent_in_group_mode=False,
    skips_sequences_without_queries=False,
    enters_empty_walk=False,
)
AITER_0_1_13 = replace(
    AITER_0_1_12,
    name="aiter-0.1.13",
    table_changes=AITER_0_1_12.table_changes | TableChange.FP8_V3,
    page_offsets="int64",
)
AITER_0_1_14 = replace(
    AITER_0_1_13,
    name="aiter-0.1.14",
    table_changes=AITER_0_1_13.table_changes | TableChange.PREFILL_SINKS,
    sink_tokens_look_ahead=False,
    bounds_table_reads=True,
)
AITER_0_1_15 = replace(
    AITER_0_1_14,
    name="aiter-0.1.15",
    table_changes=AITER_0_1_14.table_changes | TableChange.TRLOAD_GROUP_MODE | TableChange.D256_TRLOAD,
    persistent_in_group_mode=True,
    dq_acc_layout="C",
)
AITER_0_1_19 = replace(
    AITER_0_1_15,
    name="aiter-0.1.19",
    table_changes=AITER_0_1_15.table_changes | TableChange.PREFILL_SMALL_GPU,
    conditional_rescale=True,
)

# CK of 13 January 2026, as its examples build it.
CK_2026_01 = replace(
    AITER_0_1_8,
    name="2026.01",
    inferred=False,
    table_changes=AITER_0_1_8.table_changes | TableChange.D80 | TableChange.PREFILL_FP8,
    forward_flags=EXAMPLE_FORWARD_FLAGS,
    backward_flags=EXAMPLE_BACKWARD_FLAGS,
    prefill_page_sizes=(128, 256, 1024),
    misses_window_pages=False,
)

# ROCm/composable_kernel c56c6750, of the end of May 2026, which flash-attention's main has pinned since 6 July.
FLASH_ATTN_MAIN = replace(
    AITER_0_1_15,
    name="flash-attn-main",
    forward_flags=FLASH_ATTN_FLAGS,
    backward_flags=FLASH_ATTN_FLAGS,
    rounds_bf16_on=("gfx",),
)

# ROCm/rocm-libraries with every instance. It is not one tree: each part was read at its own commit.
CK_2026 = replace(
    AITER_0_1_19,
    name="2026",
    runner=AITER_0_1_19.runner._replace(keeps_fp8_p_in_float=True, has_small_sinks=True),
    inferred=False,
    table_changes=AITER_0_1_19.table_changes
    | TableChange.MX_ASYNC
    | TableChange.RDNA_ONE_D128
    | TableChange.GFX125
    | TableChange.SORTED_HEAD_DIMS,
    forward_flags=EVERYTHING,
    backward_flags=EVERYTHING,
    instance_lists=("shipped", "pr6526"),
    async_needs_whole_vectors=False,
    short_backward_names=True,
    mxfp4_p_is_fp6=True,
    clamps_fp8_p=True,
    skips_failed_loads=False,  # Its buffer loads are those of 2025.
    misses_sink_jump=False,
    empty_splits_with_sink="first",
    scales_capped_sink_in=("qr",),
    tests_lse_rows=True,
)

# CK of ROCm 10.3, as its examples build it.
CK_1_4_0 = replace(
    CK_2026,
    name="1.4.0",
    inferred=True,
    table_changes=CK_2026.table_changes
    | TableChange.V3_CAUSAL_ONLY
    | TableChange.RDNA_RETUNED
    | TableChange.TDM_PINGPONG,
    forward_flags=EXAMPLE_FORWARD_FLAGS,
    backward_flags=EXAMPLE_BACKWARD_FLAGS,
    instance_lists=("shipped",),
    rounds_bf16_on=("gfx950", "gfx11", "gfx12"),
    empty_splits_with_sink="lone",
    scales_capped_sink_in=("qr", "qr_async", "split"),
    backward_bf16_cast="nearest_even",
    dot_do_o_lanes=32,
    misplaces_short_q_bias=False,
    skips_failed_loads=True,
)


def _aiter_tags(release: CkRelease, tags: str) -> dict[str, CkRelease]:
    return {f"aiter-{tag}": release for tag in tags.split()}


# The row of each value of `version=`. `verify` tries the rows in this order, so the likeliest comes first.
RELEASES = {
    **{release.name: release for release in (CK_2026, CK_2025, FLASH_ATTN_2_8_3)},
    **_aiter_tags(AITER_0_1_19, "0.1.19 0.1.19.post1 0.1.19.post2 0.1.20 0.1.20.post1"),
    **_aiter_tags(AITER_0_1_15, "0.1.15 0.1.15.post1 0.1.15.post2 0.1.15.post3 0.1.16 0.1.16.post1 0.1.16.post2"),
    **_aiter_tags(AITER_0_1_15, "0.1.16.post3 0.1.16.post4 0.1.16.post5 0.1.16.post6 0.1.17 0.1.18"),
    **_aiter_tags(AITER_0_1_14, "0.1.14 0.1.14.post1"),
    **_aiter_tags(AITER_0_1_13, "0.1.13 0.1.13.post1"),
    **_aiter_tags(AITER_0_1_12, "0.1.12 0.1.12.post1 0.1.12.post2"),
    **_aiter_tags(AITER_0_1_10_POST1, "0.1.10.post1 0.1.10.post2 0.1.10.post3 0.1.11 0.1.11.post1"),
    **{release.name: release for release in (FLASH_ATTN_MAIN, CK_1_4_0, CK_2026_01, AITER_0_1_10)},
    **_aiter_tags(AITER_0_1_8, "0.1.8 0.1.9 0.1.9.post1"),
    **_aiter_tags(AITER_0_1_7_POST3, "0.1.7.post3 0.1.7.post4 0.1.7.post5"),
    **_aiter_tags(AITER_0_1_7, "0.1.6.post2 0.1.6.post3 0.1.7 0.1.7.post1 0.1.7.post2"),
}
DEFAULT_RELEASE = CK_2026


def release_of(spec: Spec) -> CkRelease:
    """The release that the spec's `version` names, with the behaviours that the spec states."""
    return RELEASES[spec.choice("version", RELEASES, DEFAULT_RELEASE.name)].as_stated(spec)
