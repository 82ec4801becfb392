"""Calls for which a build of CK has no kernel."""

from fmha_ref.workflows.repro.entry import Repro, seeded, under

_TARGETS = "https://github.com/ROCm/aiter/pull/4797"

REPROS = (
    Repro(
        "default-targets",
        'every CK call on gfx1250 is an "invalid argument"',
        _TARGETS,
        "Without --targets, CK's generator writes kernels for gfx9 and gfx950 only.",
        lambda: under(seeded("ck_tile:gfx1250,targets=default", "backward"), "ck_tile:gfx1250,targets=gfx1250"),
    ),
    Repro(
        "build-arch",
        "the architecture of the build is not that of the running GPU",
        _TARGETS,
        "AITER passes GPU_ARCHS as --targets. A build for gfx1250 has no branch for the gfx942 that it runs on.",
        lambda: under(seeded("ck_tile:gfx942,targets=gfx1250", "forward"), "ck_tile:gfx942,targets=gfx942+gfx1250"),
    ),
    Repro(
        "dispatch-hole",
        "MXFP8 in qr_async leaves padded fp16 head dims without an instance",
        "https://github.com/ROCm/rocm-libraries/pull/6526, reverted by pull/9461",
        "One qr_async instance needs unpadded head dims, the other a key tail. Head dim 160 with 256 keys has neither.",
        lambda: under(
            seeded("ck_tile:gfx942,instances=pr6526", "forward", seqlen_k=256, hdim=160, dtype="fp16"), "ck_tile:gfx942"
        ),
    ),
)
