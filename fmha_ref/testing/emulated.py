"""`pytest --fmha-emulate`: the whole session runs in one block of `emulate`."""

from collections.abc import Generator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

from fmha_ref.emulation.block import emulate, read_configs
from fmha_ref.emulation.record import Emulation
from fmha_ref.problem.errors import FmhaError
from fmha_ref.problem.printing import printable

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

_RAN = "fmha-ref emulated"


def start_emulating(config: pytest.Config, arch: str, configs: str) -> None:
    """It ends with the session."""
    stack = ExitStack()
    config.add_cleanup(stack.close)
    try:
        run = stack.enter_context(emulate(arch, configs=read_configs(configs)))
    except FmhaError as error:
        raise pytest.UsageError(f"--fmha-emulate: {error}") from error
    config.pluginmanager.register(_FailOnFindings(run), "fmha-emulate")


class _FailOnFindings:
    """A finding fails the collection, the fixture or the test in which its kernel ran."""

    def __init__(self, run: Emulation) -> None:
        self.run = run

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        self._judge(report)
        return report

    @pytest.hookimpl(wrapper=True, trylast=True)  # so that xfail sees the failure
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        report.user_properties += [(_RAN, title) for title in {launched.title for launched in self.run.launches}]
        self._judge(report)
        return report

    def _judge(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if self.run.memory.faults or self.run.refused:
            text = printable(str(self.run))
            if report.failed:
                report.sections.append(("fmha-ref", text))
            else:
                report.outcome = "failed"
                report.longrepr = text
        self.run.launches.clear()
        self.run.holes.clear()
        self.run.refused.clear()
        self.run.untried.clear()

    def pytest_terminal_summary(self, terminalreporter: "TerminalReporter") -> None:
        reports = [report for each in terminalreporter.stats.values() for report in each]
        properties = (pair for report in reports for pair in getattr(report, "user_properties", ()))
        titles = sorted({title for name, title in properties if name == _RAN})
        terminalreporter.write_line(f"{_RAN} {len(titles)} kernels for {self.run.arch}")
        for title in titles:
            terminalreporter.write_line(f"  {printable(title)}")
