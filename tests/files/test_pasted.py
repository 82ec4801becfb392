import pytest

from fmha_ref.families.pasted.reader import looks_like_command, parse_command
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled
from fmha_ref.problem.generate import make_problem


def forward(flags):
    return parse_command(f"tile_example_fmha_fwd {flags}")


def test_cks_defaults():
    pasted = forward("")
    assert pasted.problem == make_problem(2, 8, seqlen_q=3328, hdim=128, dtype="fp16", softmax_scale=0.0883883461356163)
    assert (pasted.pass_, pasted.values, pasted.seed) == ("forward", "uniform", 11939)
    assert pasted.kernel(with_lse=False) == "ck_tile:gfx942,lse=false"
    assert pasted.placement["q"].strides == pasted.placement["o"].strides == (8 * 3328 * 128, 128, 3328 * 128, 1)
    assert pasted.kernel() == "ck_tile:gfx942"


@pytest.mark.parametrize(
    "text",
    [
        "./bin/tile_example_fmha_fwd -b=1 -s=99 -v=2 -kname=1 -warmup=0 -repeat=1",
        "+ HIP_VISIBLE_DEVICES=1 /build/bin/tile_example_fmha_fwd -b=7 -b=1 -s=99 2>&1 | tee log",
        "$ make tile_example_fmha_fwd && bin/tile_example_fmha_fwd \\\r\n  -b=1 \\\n  '-s=99'  # fails",
        "`tile_example_fmha_fwd -b=1\n -s=99, -page_block_size=0`\n[fp16|batch|bhsd] b:1, h:8/8, valid:n",
    ],
)
def test_a_line_as_it_is_pasted(text):
    assert looks_like_command(text)
    assert parse_command(text) == forward("-b=1 -s=99")


@pytest.mark.parametrize("text", ["dump.pt", "tile_example_fmha_fwd.safetensors", "fwd.exe/q.bin", "my_test_mha.py"])
def test_a_file_is_no_command(text):
    assert not looks_like_command(text)


@pytest.mark.parametrize(
    ("mask", "alignment", "window"),
    [
        ("1", "top_left", (-1, 0)),
        ("b", "bottom_right", (-1, 0)),
        ("t:128,30", "top_left", (128, 30)),
        ("b:-1,35", "bottom_right", (-1, 35)),
        ("xt:6", "top_left", (3, 2)),
        ("xb:-1", "bottom_right", (-1, 0)),
    ],
)
def test_masks(mask, alignment, window):
    problem = forward(f"-mask={mask}").problem
    assert (problem.mask, problem.window) == (alignment, window)


def test_features():
    problem = forward(
        "-b=3 -h_k=2 -d=192 -d_v=128 -scale_s=0.5 -bias=a:1 -p_drop=0.25 -mask=t:2,0,4 -init_sink=1"
    ).problem
    assert (problem.kv_heads, problem.hdim_v, problem.softmax_scale, problem.alibi) == (2, 128, 0.5, (3,))
    assert (problem.dropout_p, problem.dropout_seed, problem.sink_tokens, problem.sink_logits) == (0.25, 1, 4, True)
    assert forward("-bias=e:2").problem.bias == (1, 1)
    assert forward("-num_splits=3").kernel("gfx950") == "ck_tile:gfx950,splits=3"


def test_layout_flags():
    places = forward("-b=1 -h=2 -s=5 -d=32 -iperm=0").placement
    assert (places["q"].strides, places["o"].strides) == (None, (320, 32, 160, 1))
    assert forward("-b=1 -h=2 -s=5 -prec=mxfp8 -qscale=mx -vlayout=c").placement["v"].strides == (1280, 1, 640, 5)


def test_group_mode():
    problem = forward("-mode=1 -b=3 -s=5,0,7,9 -s_k=4,-1 -s_kpad=8").problem
    assert (problem.seqlens_q, problem.starts_q) == ((5, 0, 7), (0, 5, 5, 12))
    assert (problem.seqlens_k, problem.starts_k) == ((4, 0, 7), (0, 8, 16, 24))


def test_lengths_left_out_are_the_runners_own_draw():
    """The figures are from CK's generate_missing_seqlens, built with libstdc++ 12."""
    problem = forward("-mode=1 -b=4 -s=100 -s_k=50").problem
    assert (problem.seqlens_q, problem.seqlens_k) == ((100,) * 4, (50, 54, 47, 49))
    assert forward("-mode=1 -b=3 -s=516 -seed=7").problem.seqlens_k == (516, 504, 528)


@pytest.mark.parametrize(
    ("line", "given", "spec"),
    [
        ("tile_example_fmha_bwd", None, "ck_tile:gfx942,bf16_cast=nearest_even"),
        ("tile_example_fmha_bwd", "ck_tile:gfx90a,bf16_cast=truncate", "ck_tile:gfx90a,bf16_cast=truncate"),
        ("tile_example_fmha_fwd", "gfx1201", "ck_tile:gfx1201,bf16_cast=nearest_even"),
        ("bwd.exe", None, "ck_tile:gfx942,bf16_cast=nearest_even"),
        ("bwd.exe -bwd_v3=2 -v3_atomic_fp32=0", None, "aiter_v3:gfx942,bf16_cast=nearest_away,atomic_bits=16"),
        ("bwd.exe -bwd_v3=1", "ck_tile:gfx950", "ck_tile:gfx950"),
        ("benchmark_mha_fwd -fwd_v3=1 -v3_bf16_cvt=2", None, "aiter_v3:gfx942,bf16_cast=truncate"),
    ],
)
def test_the_kernel_that_a_line_implies(line, given, spec):
    assert parse_command(f"{line} -prec=bf16").kernel(given) == spec


def test_test_mha():
    line = "python3 op_tests/test_mha.py -b 1 -n 8 -q 64 -k 512 -d_qk_v 192,128 -d fp16 -gr 8 -c false -l true -det 1"
    pasted = parse_command(line + " -i SBHD")
    options = {"mask": "bottom_right", "window": (172, 47), "deterministic": True}  # torch.randint after seed 0
    assert pasted.problem == make_problem(1, 8, 1, 64, 512, 192, 128, "fp16", **options)
    assert (pasted.pass_, pasted.kernel(), len(pasted.notes)) == ("both", "aiter:gfx942", 0)
    assert pasted.placement["k"].strides == (192, 192, 192, 1)
    grid = parse_command("python op_tests/test_mha.py -c true -i KVPACKED")
    assert "runs 112 problems, and the first is taken: -d bf16 -d_qk_v 32,32 -gr 1 -l false -det false" in grid.notes[0]
    assert (grid.kernel(), grid.placement["v"].strides) == ("aiter:gfx942,v3_bf16_cast=truncate", (524288, 1024, 32, 1))


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("tile_example_fmha_fwd -scale=2", BadInput, "no flag -scale. Did you mean .*-scale_s"),
        ("tile_example_fmha_fwd --b=2", BadInput, "one dash"),
        ("tile_example_fmha_fwd -b=two", BadInput, "-b=two"),
        ("tile_example_fmha_fwd -b=$batch", BadInput, r"variable \$batch"),
        ("tile_example_fmha_fwd -h=6 -h_k=4", BadInput, "not a multiple"),
        ("tile_example_fmha_fwd -prec=fp32", NotModelled, "-prec=fp32"),
        ("tile_example_fmha_fwd -page_block_size=16", BadInput, "a multiple of 128"),
        ("tile_example_fmha_fwd -s_knew=-1", NotModelled, "append-KV"),
        ("tile_example_fmha_fwd -q_eff_lens=3,4", NotModelled, "padded batch"),
        ("tile_example_fmha_fwd -mask=g:1,2", NotModelled, "generic mask"),
        ("tile_example_fmha_fwd -prec=fp8bf16 -qscale=bs", NotModelled, "-qscale=bs"),
        ("tile_example_fmha_fwd -prec=mxfp8 -qscale=mx", BadInput, "-vlayout=c"),
        ("tile_example_fmha_fwd -vlayout=c", NoKernel, "column-major"),
        ("tile_example_fmha_bwd -dbias=1", BadInput, "-bias=e"),
        ("fwd.exe -b=1\nfwd.exe -b=2", BadInput, "2 commands"),
        ("python test_mha.py -d 128", BadInput, "invalid choice"),
    ],
)
def test_refusals_name_the_flag(line, error, message):
    with pytest.raises(error, match=message):
        parse_command(line)
