"""Small cases, and the ways in which people save them."""

import pickle
import zipfile

import ml_dtypes
import numpy as np

from fmha_ref.cli.flags import InputFlags
from fmha_ref.cli.inputs import hints_of
from fmha_ref.problem.case import Case
from fmha_ref.problem.generate import generate, make_problem
from fmha_ref.problem.tensors import INDEX_TENSORS, logical_shapes
from tests.support import assert_same_bits

BF16 = np.dtype(ml_dtypes.bfloat16)
SHAPE = {"batch": 2, "heads": 4, "kv_heads": 2, "seqlen_q": 11, "seqlen_k": 13, "hdim": 8}


def sample(pass_="both", **options):
    """Outputs are random: reading a file does not depend on them."""
    problem = make_problem(**SHAPE | options)
    tensors = {name: x for name, x in generate(problem, pass_, 1).items() if name not in INDEX_TENSORS}
    element = tensors["q"].dtype if tensors["q"].itemsize == 2 else BF16
    rng = np.random.default_rng(0)
    for name in ("o", "lse") if pass_ == "forward" else ("o", "lse", "dq", "dk", "dv"):
        values = rng.standard_normal(logical_shapes(problem)[name], np.float32)
        tensors[name] = values if name == "lse" else values.astype(element)
    return Case(problem, pass_, tensors)


def parsed_hints(layout=None, shapes=None, names=None, **flags):
    """The hints that these flags of the command line give. Any other keyword is an option of the problem."""
    options = {name: flags.pop(name) for name in list(flags) if not hasattr(InputFlags, name)}
    layouts = [layout] if isinstance(layout, str) else layout
    return hints_of(InputFlags(layout=layouts, shape=shapes, map_=names, problem_options=options, **flags))


def assert_same_case(got, expected, but=()):
    assert (got.problem, got.pass_) == (expected.problem, expected.pass_)
    assert got.tensors.keys() == expected.tensors.keys()
    for name in expected.tensors.keys() - set(but):
        assert_same_bits(got.tensors[name], expected.tensors[name], name)


def stored_as(layout, x):
    order = ["bshd".index(axis) for axis in layout]
    return np.ascontiguousarray(x.transpose(order)) if x.ndim == 4 else x


def savetxt(path, x, form="%g"):
    """As CK's HostTensor::savetxt."""
    path.write_text("".join(form % value + "\n" for value in x.astype(np.float32).ravel()))


def _opcodes(value):
    return pickle.dumps(value, 2)[2:-1]


def view_opcodes(key, shape, strides, offset=0):
    """What torch.save writes for a bf16 view on a GPU."""
    storage = b"(" + _opcodes("storage") + b"ctorch\nBFloat16Storage\n" + _opcodes(key) + _opcodes("cuda:0") + b"K\0tQ"
    arguments = storage + b"".join(map(_opcodes, (offset, shape, strides, False))) + b"ccollections\nOrderedDict\n)R"
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + arguments + b"tR"


def write_pt(path, entries, storages, compression=zipfile.ZIP_STORED):
    """A torch.save file without torch. An entry of bytes is pickle opcodes."""
    items = b"".join(_opcodes(name) + (x if isinstance(x, bytes) else _opcodes(x)) for name, x in entries.items())
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("dump/data.pkl", b"\x80\2}(" + items + b"u.")
        for key, data in storages.items():
            archive.writestr(f"dump/data/{key}", data)
    return path


def write_case_as_pt(path, case, **options):
    tensors = {name: x for name, x in case.tensors.items() if x.dtype == BF16}
    views = {name: view_opcodes(name, x.shape, tuple(s // 2 for s in x.strides)) for name, x in tensors.items()}
    return write_pt(path, views | options, {name: x.tobytes() for name, x in tensors.items()})
