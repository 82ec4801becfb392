"""Runs one workgroup at a time: its registers, LDS and logs, and its way into global memory."""

import threading

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.atomics.adds import NATIVE_ADDS
from fmha_ref.atomics.space import AddressSpace
from fmha_ref.gpu.emulator import core, state
from fmha_ref.gpu.emulator.errors import Deadlock, EndlessLoop, KernelFault, UnknownInstruction
from fmha_ref.gpu.emulator.program import DecodedKernel, link
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.gpu.emulator.startup import Startup
from fmha_ref.gpu.plan import Dim3
from fmha_ref.problem.errors import FmhaError

_SLICE = 1 << 19  # instructions between two returns to Python, where an interrupt is seen
_TRAPS = {
    state.FLOAT_MODE: (UnknownInstruction, "sets a rounding, denormal or overflow mode that is not emulated"),
    state.BUFFER_KIND: (UnknownInstruction, "uses a swizzled or structured buffer descriptor, which is not emulated"),
    state.TENSOR_KIND: (UnknownInstruction, "uses a tensor descriptor of a kind or size that is not emulated"),
    state.HALVES_DIFFER: (
        UnknownInstruction,
        "has other operands in lanes 16 to 31 than in 0 to 15, which gfx11 forbids",
    ),
    state.MISALIGNED_ATOMIC: (KernelFault, "makes an atomic access that is not aligned"),
    state.OUTSIDE_SCRATCH: (KernelFault, "reaches outside the lane's scratch memory"),
    state.WILD_JUMP: (KernelFault, "jumps to an address that holds no instruction"),
}


def _words(*shape: int) -> np.ndarray:
    """Uninitialised, and starting on a cache line."""
    spare = np.empty(int(np.prod(shape)) + 32, np.uint32)
    return spare[-spare.ctypes.data % 64 // 4 :][: spare.size - 32].reshape(shape)


class RegionTable:
    """The table through which compiled code reaches an address space. A region is added when a wave first needs it."""

    def __init__(self, space: AddressSpace) -> None:
        self.space = space
        self.entries = np.zeros(state.MAX_REGIONS, state.REGION)
        self._backings: list[np.ndarray] = []
        self._lock = threading.Lock()

    def add(self, low: int, data: np.ndarray) -> None:
        """Back the addresses from `low` on with these bytes."""
        region = self.entries[len(self._backings)]
        self._backings.append(data)
        region["low"], region["host"] = low, data.ctypes.data
        region["high"] = low + data.size  # last, since other threads take the first empty region for the end

    def map(self, address: int, where: str) -> None:
        """Back an address by its allocation, or else by the part of a stray page that lies between allocations."""
        with self._lock:
            known = self.entries[: len(self._backings)]
            if np.any((known["low"] <= address) & (address < known["high"])):
                return
            if not 0 <= address < 2**62:
                raise KernelFault(f"{where} accesses {address % 2**64:#x}, which no GPU can map")
            if len(known) == state.MAX_REGIONS:
                raise KernelFault(f"{where} accesses {address:#x}, after thousands of pages outside every allocation")
            ((backing, _),) = self.space.route(np.array([address]))
            low, high = backing.base, backing.base + backing.data.size
            for other in self.space.touching(low, high):
                if other.base > address:
                    high = min(high, other.base)
                elif other is not backing:
                    low = max(low, other.base + other.data.size)
            self.add(low, backing.data[low - backing.base : high - backing.base])


class WorkgroupRunner:
    """Registers, LDS and logs. They are allocated once, and used for one workgroup after another."""

    def __init__(
        self, program: DecodedKernel, startup: Startup, regions: RegionTable, settings: EmulatorSettings
    ) -> None:
        self.program = program
        self.startup = startup
        self.regions = regions
        self.settings = settings
        self.steps = link(program)
        self.waves = startup.waves.copy()
        self._groups = np.zeros(1, state.GROUP)
        self.state = self._groups[0]
        count = len(self.waves)
        self._vectors = _words(count, program.rows + 2, state.LANES)  # a step may read one row past a register
        self._scratch = _words(count, state.LANES * -(-startup.info.scratch_bytes // 4))
        self._lds = _words(startup.lds_bytes // 4)
        self._shadow = np.empty(2 * self._lds.size * settings.races, state.TOUCH)
        self._logs = {
            "accesses": np.empty(state.MAX_ACCESSES, state.ACCESS),
            "writes": np.empty(state.MAX_WRITES, state.WRITE),
            "samples": np.empty(state.MAX_SAMPLES, state.SAMPLE),
            "races": np.empty(state.MAX_RACES, state.RACE),
        }
        self.id: Dim3 = (0, 0, 0)
        self.finished = False
        self.failure: FmhaError | None = None

    def start(self, workgroup: Dim3, passes_on: tuple[int, int]) -> None:
        """Reset everything for this workgroup. Registers, LDS and scratch are poisoned."""
        self.id = workgroup
        self.finished = False
        self.failure = None
        for memory in (self._vectors, self._scratch, self._lds):
            memory.fill(state.POISON)
        self._shadow.view(np.uint8).fill(0)
        self._vectors[:, state.TEMPORARIES] = self.startup.thread_ids
        self.waves[:] = self.startup.waves
        self.startup.set_ids(self.waves, workgroup)
        for name, memory in (("vectors", self._vectors), ("scratch", self._scratch)):
            self.waves[name] = memory.ctypes.data + memory.strides[0] * self.waves["number"]
        self._groups.view(np.uint8).fill(0)
        fields = {
            "turn": 1 if self.settings.waves == "lockstep" else 1 << 62,
            "lds": self._lds.ctypes.data,
            "lds_bytes": self._lds.nbytes,
            "shadow": self._shadow.ctypes.data if self._shadow.size else 0,
            "scratch_bytes": self._scratch.shape[1] // state.LANES * 4,
            "regions": self.regions.entries.ctypes.data,
            "pass_low": passes_on[0],
            "pass_high": passes_on[1],
            "atomic_ftz": NATIVE_ADDS[self.program.gpu.atomic_add].limits[0],
        }
        for name, value in (fields | {name: log.ctypes.data for name, log in self._logs.items()}).items():
            self.state[name] = value

    def advance(self, cancelled: threading.Event) -> None:
        """Run until the workgroup ends, fails, or needs its logs committed."""
        try:
            with ieee_mode():
                while not cancelled.is_set() and self._run_slice():
                    pass
        except FmhaError as failure:  # it counts only if the workgroup read nothing stale
            self.failure = failure

    def take(self, log: str, counter: str) -> np.ndarray:
        """Empty a log. The entries last until the workgroup runs on."""
        entries = self._logs[log][: self.state[counter]]
        self.state[counter] = 0
        return entries

    def _run_slice(self) -> bool:
        """Run for a while. Returns whether the workgroup can go on without waiting for its turn."""
        limit = self.settings.max_instructions
        self.state["deadline"] = min(self.state["executed"] + _SLICE, limit + 1)
        status = core.run(self._groups, self.waves, self.steps)
        if status == state.UNMAPPED:
            self.regions.map(int(self.state["wanted"]), self._where())
        elif status == state.TRAPPED:
            raise self._trap()
        elif status == state.DEADLOCKED:
            raise Deadlock(f"{self._name()} waits at a barrier that never completes. {self._positions()}")
        elif status == state.OUT_OF_TIME and self.state["executed"] > limit:
            raise EndlessLoop(
                f"{self._name()} seems to loop endlessly: it passed {limit} instructions. {self._positions()}"
            )
        self.finished = status == state.FINISHED
        return status in (state.UNMAPPED, state.OUT_OF_TIME)

    def _instruction(self, wave: int) -> int:
        return int(self.steps["instruction"][self.waves["pc"][wave]])

    def _name(self) -> str:
        return f"workgroup {self.id} of {self.program.code.label}"

    def _where(self) -> str:
        wave = int(self.state["current"])
        return f"wave {wave} of {self._name()}, at {self.program.describe(self._instruction(wave))},"

    def _positions(self) -> str:
        places: dict[int, list[str]] = {}
        for wave in np.flatnonzero(self.waves["ended"] == 0).tolist():
            places.setdefault(self._instruction(wave), []).append(str(wave))
        return "; ".join(f"Wave {', '.join(waves)} at {self.program.describe(at)}" for at, waves in places.items())

    def _trap(self) -> FmhaError:
        if self.state["trap"] == state.NOT_DECODED:
            lacking = self.program.refusals[self._instruction(int(self.state["current"]))]
            return UnknownInstruction(f"{self._where()} cannot go on: the emulator does not know {lacking}")
        kind, reason = _TRAPS[int(self.state["trap"])]
        return kind(f"{self._where()} {reason}")
