"""Triton's autotuner and benchmarks, where nothing can be timed.

The autotuner still compiles and tries configurations, so that its hooks and its checks of resources apply. It is told
that the first which fits is the fastest. That choice is kept for the block alone.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from unittest.mock import patch

import triton
import triton.testing
from triton.runtime.autotuner import Autotuner

from fmha_ref.emulation.driver import EmulatorDriver, Triton


def _untimed(function: Callable[[], object], *_: object, quantiles: Sequence[float] = (), **__: object) -> object:
    """In place of `do_bench`: one call, and NaN for its time."""
    function()
    return [math.nan] * len(quantiles) if quantiles and len(quantiles) > 1 else math.nan


class _Choice:
    """The choice of a configuration, for one call of an autotuned kernel."""

    def __init__(self, tuner: Autotuner, driver: EmulatorDriver, configs: str | int, untried: dict[str, int]) -> None:
        self.tuner = tuner
        self.function = tuner.fn
        self.driver = driver
        self.configs = configs
        self.untried = untried
        self.is_made = False

    def prune_configs(self, keywords: dict[str, object]) -> list[triton.Config]:
        configs = list(type(self.tuner).prune_configs(self.tuner, keywords))
        if self.configs != "all" and len(configs) > 1:
            self.untried[self.tuner.base_fn.__name__] = len(configs) - 1
        first = self.configs % len(configs) if isinstance(self.configs, int) and configs else 0
        return configs[first:] + configs[:first]

    def do_bench(self, call: Callable[[], None], **_: object) -> list[float]:
        """A configuration that does not fit raises, and the autotuner passes over it."""
        was_made = self.is_made
        if not was_made or self.configs == "all":
            with patch.object(self.driver, "trial", "copied" if was_made else "dry"):
                call()
        self.is_made = True
        return [float(was_made)]

    def run(self, *arguments: object, **keywords: object) -> object:
        """In place of the tuned function's, to tell the driver the configuration."""
        tuned = {name for config in self.tuner.configs for name in config.kwargs}
        with patch.object(self.driver, "config", {name: value for name, value in keywords.items() if name in tuned}):
            return self.function.run(*arguments, **keywords)

    def __getattr__(self, name: str) -> Triton:
        return getattr(self.function, name)


@contextmanager
def without_timing(driver: EmulatorDriver, configs: str | int, untried: dict[str, int]) -> Iterator[None]:
    """`untried` gets the number of configurations that each kernel leaves out."""
    caches: dict[Autotuner, dict[object, object]] = {}
    usual_run = getattr(Autotuner.run, "__wrapped__", Autotuner.run)

    def run(tuner: Autotuner, *arguments: object, **keywords: object) -> object:
        choice = _Choice(tuner, driver, configs, untried)
        own = {"fn": choice, "prune_configs": choice.prune_configs, "do_bench": choice.do_bench}
        with patch.dict(vars(tuner), own, cache=caches.setdefault(tuner, {}), cache_results=False):
            result = usual_run(tuner, *arguments, **keywords)
            chosen = tuner.best_config
        tuner.best_config = chosen
        return result

    vars(run)["__wrapped__"] = usual_run
    with (
        patch.object(Autotuner, "run", run),
        patch.multiple(triton.testing, do_bench=_untimed, do_bench_cudagraph=_untimed),
        triton.knobs.autotuning.scope(),
    ):
        triton.knobs.autotuning.listener = None
        yield
