"""Bring generated records up to date.

Run `python -m tests.regenerate index`, `... evidence`, `... frozen`, `... aiter`, `... hazards`,
`... paged_hazards`, `... pins`, or `... pins SUITE...`.
"""

import json
import sys

from fmha_ref.families import evidence
from fmha_ref.families.aiter import checkout
from fmha_ref.files.atomic_write import write_text
from fmha_ref.files.case_file import read_case
from fmha_ref.verify.known import write_known
from fmha_ref.workflows.goldens.make import make_goldens
from fmha_ref.workflows.goldens.manifest import file_digest
from fmha_ref.workflows.grids.grid import SUITES, load_grid, suite_names
from tests.families import aiter_hazards, aiter_paged, aiter_tags
from tests.frozen.problems import DIGESTS, frozen_records
from tests.recordings import index, support_table
from tests.support import GOLDEN

INDEX = GOLDEN / "index.json"


def index_entry(path):
    case = read_case(path)
    problem = case.problem
    shape = {name: getattr(problem, name) for name in ("dtype", "heads", "kv_heads", "hdim_q", "hdim_v")}
    shape |= {name: getattr(problem, name) for name in ("seqlens_q", "seqlens_k", "mask")}
    return {
        "file": path.relative_to(GOLDEN).as_posix(),
        "kernel": case.kernel,
        "pass": case.pass_,
        "problem": shape
        | {"features": sorted(problem.features | ({"deterministic"} if problem.deterministic else set()))},
        "evidence": case.evidence,
        "sha256": file_digest(path),
    }


def index_text():
    paths = sorted(GOLDEN.rglob("*.safetensors"), key=lambda path: path.as_posix())
    lines = ",\n".join(f"  {json.dumps(index_entry(path))}" for path in paths)
    return f'{{\n "format": "fmha-ref-index/1",\n "cases": [\n{lines}\n ]\n}}\n'


def main(what, *names):
    if what == "index":
        write_text(INDEX, index_text())
    elif what == "evidence":
        write_text(evidence.INDEX, index.index_text())
        write_text(support_table.PAGE, support_table.page_text())
    elif what == "aiter":
        write_text(checkout.FILES, aiter_tags.files_text())
    elif what == "hazards":
        write_known(aiter_hazards.LIST, (), aiter_hazards.survey())
    elif what == "paged_hazards":
        write_known(aiter_paged.LIST, (), aiter_paged.survey())
    elif what == "frozen":
        write_text(DIGESTS, "".join(json.dumps(record) + "\n" for record in frozen_records()))
    elif what == "pins":
        for name in names or suite_names():
            made = make_goldens(
                load_grid(SUITES / f"{name}.toml"),
                SUITES / f"{name}.json",
                "compact",
                overwrite=True,
                accept_faulty=True,
            )
            print(
                f"{name}: {len(made.cases)} cases",
                *(f"skipped {case['name']}: {case['reason']}" for case in made.skipped),
                sep="\n  ",
            )
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:] or ["help"])
