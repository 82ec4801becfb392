# Needs only Python 3.11+ and make. Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: verify test test-wide test-install test-floors test-oldest-triton lint bench
verify: .venv/core.ok  ## verify a case that was recorded on an H100
	$(BIN)/fmha-ref verify golden/sm90/bwd_fp16_d64_q130_k300.safetensors

test: .venv/test.ok
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile

test-wide: .venv/test.ok  ## the long matrices: real kernels, which write golden/digests/, and upstream's grids
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -m wide

test-install: .venv/test.ok  ## a wheel in a fresh environment; needs a package index
	$(BIN)/python -m pytest -m wide -k wheel tests/test_install.py

# Something of each dependency: help, file formats, casts, the JIT cache, the plugin, a report, a cluster, a code object.
SMOKE := tests/verdicts/test_released_files.py tests/verdicts/test_no_crash_or_hang.py tests/cli/test_commands.py \
	tests/files/test_case_file.py tests/test_recorded_cases.py tests/arith/test_casts.py \
	tests/testing/test_plugin.py tests/verify/test_report.py \
	tests/workflows/test_sweeps.py::test_a_cluster_that_loses_a_worker_equals_the_local_run \
	tests/gpu/test_emulator_commands.py::test_diff_against_the_model
test-floors: .venv/floors/ok  ## a few tests, on the lowest versions that pyproject.toml allows
	.venv/floors/bin/python -m pytest -n auto --maxprocesses 8 --dist loadfile $(SMOKE)

test-oldest-triton: .venv/test.ok  ## `emulate` on the oldest Triton that pyproject.toml allows; needs torch
	test -d .venv/triton-3.7 || $(BIN)/python -m pip install --quiet --no-deps --target .venv/triton-3.7 'triton==3.7.*'
	PYTHONPATH=$(CURDIR)/.venv/triton-3.7 $(BIN)/python -m pytest -n auto --maxprocesses 8 tests/emulation

lint: .venv/lint.ok
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/check_structure.py

BENCHMARKS := gemm elementwise attention footprint emulator mutants sweep review legal near identification resolve generic diagnosis
bench: .venv/bench.ok  ## all run, even after one that misses its target
	@status=0; for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/floors/ok: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv --clear --without-pip .venv/floors
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip install --quiet --python .venv/floors --resolution lowest-direct --editable '.$(EXTRAS_test)'
	@touch $@

EXTRAS_test := [test,kernels,report,cluster]
EXTRAS_lint := [lint,test,kernels,report]
EXTRAS_bench := [bench,kernels,cluster]
.PRECIOUS: .venv/%.ok
.venv/%.ok: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.$(EXTRAS_$*)'
	@touch $@
