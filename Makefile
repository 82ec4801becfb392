# Needs only Python 3.11+ and make. Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: verify test test-wide lint bench
verify: .venv/core.ok  ## verify a case that was recorded on an H100
	$(BIN)/fmha-ref verify golden/sm90/bwd_fp16_d64_q130_k300.safetensors

test: .venv/test.ok
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile

test-wide: .venv/test.ok  ## the long matrices: many real kernels, and upstream's parameter grids
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -m wide

lint: .venv/lint.ok
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

BENCHMARKS := gemm elementwise attention footprint emulator sweep legal near faults identification diagnosis
bench: .venv/bench.ok  ## all run, even after one that misses its target
	@status=0; for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

$(BIN)/python:
	$(PYTHON) -m venv .venv

EXTRAS_test := [test,kernels,report,cluster]
EXTRAS_lint := [lint,test,kernels,report]
EXTRAS_bench := [bench,kernels,cluster]
.PRECIOUS: .venv/%.ok
.venv/%.ok: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.$(EXTRAS_$*)'
	@touch $@
