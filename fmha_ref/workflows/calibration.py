"""Runs the probes on a GPU, and compares each candidate model of its arithmetic with the results."""

from collections.abc import Callable

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.families.profile import GROUPS, ProbeOutcome, Profile
from fmha_ref.gpu.device.device import Device
from fmha_ref.gpu.probes.catalogue import gpu_to_probe, probes_of
from fmha_ref.gpu.probes.probe import Experiment, Probe, build_probes, hexadecimal, run_probe
from fmha_ref.problem.errors import BadInput
from fmha_ref.verify.bits import differs

DEFAULT_WAVES = 2048
LEAST_WAVES = 8  # these hold every kind of input once
MOST_WAVES = 2**16
KEPT_COUNTER_EXAMPLES = 32


def calibrate(
    device: Device, waves: int = DEFAULT_WAVES, seed: int = 0, progress: Callable[[float], None] | None = None
) -> Profile:
    """Measure a device's arithmetic. Each probe runs `waves` matrix instructions, or 1024 scalar ones for each."""
    if not LEAST_WAVES <= waves <= MOST_WAVES or seed < 0:
        raise BadInput(f"calibration takes {LEAST_WAVES} to {MOST_WAVES} waves and a seed of 0 or more")
    gpu = gpu_to_probe(device.arch)
    probes = probes_of(gpu)
    image = build_probes(probes, gpu)
    outcomes = []
    for number, probe in enumerate(probes):
        with ieee_mode(), np.errstate(all="ignore"):
            experiment = probe.experiment(np.random.default_rng([seed, number]), waves)
            outcomes.append(_judge(probe, experiment, run_probe(device, gpu, image, probe, experiment)))
        if progress:
            progress((number + 1) / len(probes))
    return Profile(device.name, device.arch, device.compute_units, seed, tuple(outcomes))


def describe(profile: Profile) -> str:
    """For each part of the arithmetic: the verdict, then each probe's count of differing results by candidate."""
    lines = [f"{profile.device}: {profile.arch}, {profile.compute_units} compute units"]
    for group in profile.groups:
        lines += ["", f"{GROUPS[group]}: {_verdict(profile, group)}"]
        for outcome in (outcome for outcome in profile.outcomes if outcome.group == group):
            counts = ", ".join(f"{name} {n}" for name, n in sorted(outcome.differing.items(), key=lambda item: item[1]))
            lines.append(f"  {outcome.probe:<36}{outcome.samples:>9} results; differing: {counts}")
    return "\n".join(lines)


def _verdict(profile: Profile, group: str) -> str:
    fitting = " and ".join(profile.fitting(group))
    if not any(outcome.expected for outcome in profile.outcomes if outcome.group == group):
        return f"fits {fitting}" if fitting else "NO MODEL FITS"
    if profile.confirms(group):
        return "as modelled"
    return "NOT AS MODELLED" + (f"; it fits {fitting}" if fitting else "")


def _judge(probe: Probe, experiment: Experiment, results: np.ndarray) -> ProbeOutcome:
    predictions = experiment.predictions
    wrong = {name: differs(results, prediction) for name, prediction in predictions.items()}
    differing = {name: int(np.count_nonzero(where)) for name, where in wrong.items()}
    nearest = probe.expected or min(differing, key=differing.__getitem__)

    def counter_example(index: tuple[int, ...]) -> dict[str, object]:
        answers = {"device": hexadecimal(results[index]), nearest: hexadecimal(predictions[nearest][index])}
        return {**experiment.operands(index), **answers}

    places = np.argwhere(wrong[nearest])
    spread = places[:: max(len(places) // KEPT_COUNTER_EXAMPLES, 1)][:KEPT_COUNTER_EXAMPLES]
    examples = tuple(counter_example(tuple(index)) for index in spread.tolist())
    return ProbeOutcome(probe.name, probe.group, results.size, differing, probe.expected, examples)
