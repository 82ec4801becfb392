"""The probes: built for every target, run on the emulator, and run on a real GPU if there is one."""

import json
from pathlib import Path

import pytest

from fmha_ref.families.profile import PROFILE_VARIABLE, ProbeOutcome, Profile
from fmha_ref.families.registry import resolve
from fmha_ref.gpu.code_object import CodeObject
from fmha_ref.gpu.device.device import Device
from fmha_ref.gpu.emulator.disassembler import find_objdump
from fmha_ref.gpu.probes.catalogue import gpu_to_probe, probes_of
from fmha_ref.gpu.probes.probe import build_probes
from fmha_ref.problem.errors import BadInput, NotModelled, Unavailable
from fmha_ref.problem.generate import make_problem
from fmha_ref.workflows.calibration import calibrate, describe
from tests.gpu.fake_runtime.library import use_fake_gpu
from tests.gpu.real import real_device

PROBLEM = make_problem(batch=1, heads=1, kv_heads=1, seqlen_q=128, seqlen_k=128, hdim=128, dtype="bf16")
USUAL_CORES = {
    "gfx90a": ("cdna2", None),
    "gfx942": ("cdna3", "cdna3_fp8"),
    "gfx950": ("cdna3", "cdna4_narrow"),
    "gfx1100": ("rdna3", None),
    "gfx1201": ("rdna4", "rdna4_fp8"),
    "gfx1250": ("cdna3", "cdna4_narrow"),
}


def on_emulator(monkeypatch, arch, **settings):
    if arch == "gfx1250":
        try:
            find_objdump()
        except Unavailable as error:
            pytest.skip(str(error))
    use_fake_gpu(monkeypatch, arch, settings=settings)
    with Device("hip") as device:
        return calibrate(device, waves=8)


def use(monkeypatch, tmp_path, profile):
    (tmp_path / "profile.json").write_text(profile.to_json())
    monkeypatch.setenv(PROFILE_VARIABLE, str(tmp_path / "profile.json"))


@pytest.mark.kernels
@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250"])
def test_probes_compile(arch):
    pytest.importorskip("ziglang")
    gpu = gpu_to_probe(arch)
    probes = probes_of(gpu)
    code = CodeObject.load(build_probes(probes, gpu))
    assert (code.arch, sorted(code.kernels)) == (arch, sorted(probe.name for probe in probes))


@pytest.mark.kernels
@pytest.mark.parametrize("arch", USUAL_CORES)
def test_only_the_emulators_own_arithmetic_fits(monkeypatch, arch):
    profile = on_emulator(monkeypatch, arch)
    fits = [profile.fitting(group) for group in ("matrix", "matrix_narrow", "functions")]
    assert fits == [[name] if name else [] for name in (*USUAL_CORES[arch], "amd")], describe(profile)
    assert all(map(profile.confirms, profile.groups)), describe(profile)
    for outcome in profile.outcomes:
        assert not outcome.counter_examples
        assert any(outcome.differing.values()) or len(outcome.differing) == 1, (
            f"{outcome.probe} tells no candidates apart"
        )


@pytest.mark.kernels
def test_a_swapped_device_is_recognised_and_its_profile_selects_that_arithmetic(monkeypatch, tmp_path):
    profile = on_emulator(monkeypatch, "gfx942", core="rdna4", functions="exact", soffset_checked=False)
    assert (profile.fitting("matrix"), profile.fitting("functions")) == (["rdna4"], ["exact"])
    assert "the range check of buffers: NOT AS MODELLED" in describe(profile)
    example = next(outcome for outcome in profile.outcomes if outcome.group == "buffer_range").counter_examples[0]
    assert example["soffset"] > 0
    assert (example["device"], example["dword_rule"]) == ("0x01", "0x00")

    use(monkeypatch, tmp_path, profile)
    assert Profile.load(tmp_path / "profile.json") == profile
    kernel = resolve("ck_tile:gfx942", PROBLEM, "forward")
    assert (kernel.forward.gemm_qk.core.name, kernel.forward.functions.name) == ("rdna4", "exact")
    assert (kernel.spec.options["matrix"], kernel.spec.options["functions"]) == ("rdna4", "exact")
    assert kernel.evidence.assumed == (
        "the range check of buffers, which the profile of Emulated GPU does not confirm",
    )


def made_up(arch, core):
    outcomes = (
        ProbeOutcome(
            "wmma",
            "matrix",
            100,
            {"cdna3": 0, "rdna4": 0} | {name: 7 for name in ("cdna3", "rdna4") if name != core},
            None,
        ),
        ProbeOutcome("exp", "functions", 100, {"amd": 0, "exact": 3}, None),
    )
    return Profile("A GPU", arch, 256, 0, outcomes)


def test_a_profile_raises_the_evidence_of_what_it_confirms(monkeypatch, tmp_path):
    def evidence(spec):
        return resolve(spec, PROBLEM, "backward").evidence

    assert evidence("aiter_v3:gfx1250").arithmetic == "assumed"
    use(monkeypatch, tmp_path, made_up("gfx1250", "rdna4"))
    assert evidence("aiter_v3:gfx1250").arithmetic == "measured"
    assert "(cdna3), which the profile of A GPU does not confirm" in str(evidence("aiter_v3:gfx1250,matrix=cdna3"))
    assert "the profile is of gfx1250, so it does not apply" in evidence("ck_tile:gfx942").assumed


def test_a_profile_that_no_model_fits_raises_nothing(monkeypatch, tmp_path):
    use(monkeypatch, tmp_path, made_up("gfx1250", None))
    kernel = resolve("aiter_v3:gfx1250", PROBLEM, "backward")
    assert (kernel.spec.options["matrix"], kernel.evidence.arithmetic) == ("cdna3", "assumed")
    assert "NO MODEL FITS" in describe(made_up("gfx1250", None))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda fields: {**fields, "format": "fmha-ref-profile/2"}, "this version reads fmha-ref-profile/1"),
        (lambda fields: {**fields, "outcomes": [{**fields["outcomes"][0], "samples": 0}]}, "impossible counts"),
        (lambda fields: {**fields, "outcomes": 3}, "not a profile"),
        (lambda fields: [fields], "not a profile"),
    ],
)
def test_a_damaged_profile_is_refused(tmp_path, damage, message):
    (tmp_path / "p.json").write_text(json.dumps(damage(json.loads(made_up("gfx942", "cdna3").to_json()))))
    with pytest.raises(BadInput, match=message):
        Profile.load(tmp_path / "p.json")


def test_a_profile_that_an_h100_wrote_opens_whole():
    """Users keep their profiles, so this file is never written again."""
    path = Path(__file__).with_name("h100_profile.json")
    profile = Profile.load(path)
    assert json.loads(profile.to_json()) == json.loads(path.read_text())
    assert profile.fitting("matrix") == profile.fitting("functions") == ["sm90"]
    assert all(map(profile.confirms, profile.groups))


def test_an_architecture_without_probes():
    with pytest.raises(NotModelled, match="no probes for gfx906"):
        gpu_to_probe("gfx906")


@pytest.mark.gpu
def test_a_model_fits_every_part_of_this_gpu():
    with real_device() as device:
        profile = calibrate(device, waves=256)
    assert all(map(profile.confirms, profile.groups)), describe(profile)
    if profile.arch == "sm90":
        assert profile.fitting("matrix") == profile.fitting("functions") == ["sm90"]
