"""The pytest plugin. Every suite on the machine loads this file, so it imports nothing until a test uses it."""

import os
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

    from fmha_ref.testing.oracle import Oracle

DEFAULT_KERNEL = "ck_tile:gfx942"
_REPLACED = "fmha-ref replaced"


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the --fmha flags."""
    group = parser.getgroup("fmha-ref")
    group.addoption("--fmha-kernel", metavar="SPEC", help=f"The kernel to compare with. Default: {DEFAULT_KERNEL}.")
    group.addoption("--fmha-record-goldens", action="store_true", help="Write the goldens that are missing.")
    group.addoption("--fmha-update-goldens", action="store_true", help="Also replace the goldens that differ.")
    group.addoption("--fmha-save", metavar="DIR", help="Where failing cases go. Default: a temporary folder.")
    group.addoption(
        "--fmha-accept", action="append", default=[], metavar="near|faulty", help="Let this verdict pass too."
    )
    group.addoption("--fmha-known", metavar="FILE", help="A list of known findings, from fmha-ref's --write-known.")
    group.addoption(
        "--fmha-emulate", metavar="ARCH", help="Run Triton kernels on the emulator. A finding fails its test."
    )
    group.addoption(
        "--fmha-configs", default="first", metavar="first|all|N", help="Which autotuned configurations are checked."
    )
    group.addoption(
        "--fmha-drop-in",
        action="append",
        default=[],
        metavar="aiter|flash_attn|torch",
        help="Run this library's attention on the model of --fmha-kernel, with the CPU as the GPU.",
    )
    parser.addini("fmha_kernel", "The default of --fmha-kernel.")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may ask torch for the GPU, so emulation and the drop-ins start before one is read."""
    options = early_config.known_args_namespace
    if options.fmha_emulate:
        from fmha_ref.testing.emulated import start_emulating

        start_emulating(early_config, options.fmha_emulate, options.fmha_configs)
    if options.fmha_drop_in:
        from fmha_ref.testing.drop_ins import install_drop_ins

        install_drop_ins(early_config, options)


def pytest_configure(config: pytest.Config) -> None:
    """Add the fmha_kernel marker. A plugin that a conftest.py loads starts emulation and the drop-ins only here."""
    config.addinivalue_line("markers", "fmha_kernel(spec): the kernel that fmha_oracle compares this test with")
    if config.getoption("fmha_emulate") and not config.pluginmanager.has_plugin("fmha-emulate"):
        from fmha_ref.testing.emulated import start_emulating

        start_emulating(config, config.getoption("fmha_emulate"), config.getoption("fmha_configs"))
    if config.getoption("fmha_drop_in"):
        from fmha_ref.testing.drop_ins import install_drop_ins

        install_drop_ins(config, config.option)


def pytest_terminal_summary(terminalreporter: "TerminalReporter") -> None:
    """List the goldens that --fmha-update-goldens replaced."""
    reports = [report for each in terminalreporter.stats.values() for report in each]
    properties = (pair for report in reports for pair in getattr(report, "user_properties", ()))
    for line in dict.fromkeys(line for name, line in properties if name == _REPLACED):
        terminalreporter.write_line(f"{_REPLACED} {line}")


@pytest.fixture
def fmha_oracle(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> "Oracle":
    """Compares an attention kernel's outputs with its model, or with a golden."""
    from fmha_ref.families.registry import whole_spec
    from fmha_ref.testing.oracle import Oracle, file_name

    config = request.config
    marker = request.node.get_closest_marker("fmha_kernel")
    specs = [config.getoption("fmha_kernel"), config.getini("fmha_kernel"), os.environ.get("FMHA_REF_KERNEL")]
    if marker:
        specs = [*marker.args, *marker.kwargs.values()]
        if len(specs) != 1 or not isinstance(specs[0], str):
            pytest.fail('fmha_kernel takes one spec, as in fmha_kernel("aiter:gfx950")', pytrace=False)
    save = config.getoption("fmha_save")
    test = request.node.nodeid.partition("::")[2]
    failures = config.invocation_params.dir / save if save else tmp_path_factory.getbasetemp() / "fmha-ref"
    known = config.getoption("fmha_known")
    return Oracle(
        kernel=str(whole_spec(next(filter(None, specs), DEFAULT_KERNEL))),
        golden_stem=request.path.parent / "goldens" / request.path.stem / file_name(test),
        failure_stem=failures / file_name(request.node.nodeid),
        update=config.getoption("fmha_update_goldens"),
        record=config.getoption("fmha_record_goldens"),
        accept=tuple(config.getoption("fmha_accept")),
        known=config.invocation_params.dir / known if known else None,
        on_replace=lambda line: request.node.user_properties.append((_REPLACED, line)),
    )
