"""Right dumps, made by the model, and the containers that users save them in."""

import functools
import json
import pickle

import numpy as np

from fmha_ref.backends.interface import run
from fmha_ref.files.case_file import case_metadata, case_tensors
from fmha_ref.files.raw_export import export_raw
from fmha_ref.files.safetensors_file import write_safetensors
from fmha_ref.problem.generate import make_problem
from fmha_ref.workflows.recipe import Recipe
from tests.files.samples import write_pt

CK = "ck_tile:gfx942"


@functools.cache
def right_case(kernel=CK, pass_="both", **shape):
    """Shared between tests: copy a tensor before changing it."""
    problem = make_problem(**{"heads": 2, "seqlen_q": 40} | shape)
    return run(Recipe(problem, pass_, kernel).case()).to_case()


def right_dump(kernel=CK, pass_="both", **shape):
    """The tensors that a Python caller has."""
    tensors = case_tensors(right_case(kernel, pass_, **shape))
    return {name: x for name, x in tensors.items() if name not in ("d", "dq_acc")}


def nans(x):
    return np.full_like(x, np.nan)


def save_npz(path, entries):
    np.savez(path.with_suffix(".npz"), **entries)
    return path.with_suffix(".npz")


def save_pt(path, entries):
    """As torch.save writes numpy's arrays and Python's objects."""
    opcodes = {name: pickle.dumps(value, 2)[2:-1] for name, value in entries.items()}
    return write_pt(path.with_suffix(".pt"), opcodes, {})


def save_safetensors(path, entries, metadata=None):
    tensors = {name: x for name, x in entries.items() if isinstance(x, np.ndarray)}
    texts = {name: str(value) for name, value in entries.items() if name not in tensors}
    with path.with_suffix(".safetensors").open("wb") as stream:
        write_safetensors(stream, tensors, (metadata or {}) | texts)
    return path.with_suffix(".safetensors")


def save_folder(path, entries):
    """A .npy file for each tensor, and the rest as JSON."""
    path.mkdir()
    for name, x in entries.items():
        if isinstance(x, np.ndarray):
            np.save(path / f"{name}.npy", x)
    rest = {name: value for name, value in entries.items() if not isinstance(value, np.ndarray)}
    (path / "options.json").write_text(json.dumps(rest))
    return path


def save_case(path, case, entries):
    """The case's metadata, with these entries in place of its tensors."""
    return save_safetensors(path, entries, case_metadata(case))


def save_raw(path, case, entries):
    """The case's export, after a harness has left just these tensors in it."""
    export_raw(path, case)
    for file in path.glob("*.bin"):
        file.unlink()
    for name, x in entries.items():
        x.tofile(path / f"{name}.bin")
    return path


DUMP_SAVERS = (save_npz, save_pt, save_safetensors, save_folder)
