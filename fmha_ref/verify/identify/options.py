"""What identification tries for each family. Any change that a family refuses for a problem is passed over."""

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

from fmha_ref.kernels.kernel import Direction

Change = Mapping[str, object]  # spec options; None leaves one to the dispatcher


class Step(NamedTuple):
    changes: tuple[Change, ...]
    starts: int = 1  # they are tried on this many of the best specs so far
    solves: str = ""  # an option that lists key positions: if no change fits, a list is solved for


class Options(NamedTuple):
    shared: tuple[Change, ...] = ({},)  # what both directions read
    steps: Mapping[Direction, tuple[Step, ...]] = {}  # the likeliest first; they are taken until a spec fits


def _each(**values: tuple[object, ...]) -> tuple[Change, ...]:
    return tuple(dict(zip(values, chosen, strict=True)) for chosen in product(*values.values()))


_CASTS = ("nearest_even", "truncate", "nearest_away")
_PIPELINES = (None, "qr", "qr_async", "qr_async_trload", "qr_tdm", "qr_tdm_sched")
_PIPELINE = _each(pipeline=_PIPELINES, tile=(None,), splits=(None,))
_TILES = _each(tile=("128x128", "128x64", "128x32", "64x128", "64x64", "64x32"))
_BACKWARD_TILES = _each(tile_backward=("16x128", "32x128", "16x64", "32x64", "16x192"))
_COMPUTE_UNITS = _each(compute_units=(304, 256, 228, 110, 104, 80, 64, 48, 32))
# Those that clang 22 gives: its vectoriser leaves unfused the rescale, or one register of scores.
KNOWN_FUSING = (
    *_each(unfused_keys=("none",), rescale_fma=(True, False)),
    *_each(unfused_keys=("23+31", "87+95", "59+63"), rescale_fma=(True,)),
)
_FUSING = Step(KNOWN_FUSING, starts=3, solves="unfused_keys")
_BACKWARD_FUSING = Step(
    _each(unfused_keys_backward=("none", "64-127", "128-191")), starts=2, solves="unfused_keys_backward"
)
_OTHER_FORWARDS = (_FUSING, Step(_TILES + _each(splits=(1, 2, 4, 8), pipeline=(None,))), _FUSING)
_OTHER_BACKWARDS = (_BACKWARD_FUSING, Step(_BACKWARD_TILES + _COMPUTE_UNITS), _BACKWARD_FUSING)
_CK = Options(
    _each(version=(2026, 2025), bf16_cast=_CASTS, dq_acc_layout=(None,)),
    {
        "forward": (Step(_PIPELINE), *_OTHER_FORWARDS),
        "backward": (Step(_each(tile_backward=(None,))), *_OTHER_BACKWARDS),
    },
)
_DEVICES, _ATOMIC_BITS = _each(device=("mi300", "mi308")), _each(atomic_bits=(32, 16))
_V3_LAUNCHES = _each(dispatch=("forced",)) + _each(addressing=("shipped", "repaired"))
_MULTIPROCESSORS = (Step(_each(compute_units=(132, 114, 78))),)

OPTIONS = {
    "ck_tile": _CK,
    "rocm_ck": _CK,
    "aiter_v3": Options(
        _each(version=(2026, 2025), bf16_cast=_CASTS),
        {"forward": (Step(_DEVICES + _V3_LAUNCHES),), "backward": (Step(_ATOMIC_BITS + _V3_LAUNCHES),)},
    ),
    "aiter": _CK._replace(
        shared=_each(version=(2026, 2025), v3_bf16_cast=_CASTS, ck_bf16_cast=_CASTS[:2], dq_acc_layout=(None,)),
        steps={
            "forward": (Step(_PIPELINE + _DEVICES), *_OTHER_FORWARDS),
            "backward": (Step(_ATOMIC_BITS), *_OTHER_BACKWARDS),
        },
    ),
    "flash_attn_2": Options(steps={"forward": _MULTIPROCESSORS, "backward": _MULTIPROCESSORS}),
}
# Tried for an architecture, in this order. rocm_ck has CK Tile's arithmetic, so only a spec can tell it.
FAMILIES = ("ck_tile", "aiter_v3", "aiter", "flash_attn_2")
PORTABLE = ("atomic_order", "compute_units", "matrix", "functions")  # options that are kept in another family
