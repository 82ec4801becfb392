"""Runs one workgroup at a time: its registers, LDS and logs."""

import math
import threading
from dataclasses import dataclass, field

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.atomics.adds import NATIVE_ADDS
from fmha_ref.gpu.emulator import core, state
from fmha_ref.gpu.emulator.errors import Deadlock, EndlessLoop, KernelFault, UnknownInstruction
from fmha_ref.gpu.emulator.program import DecodedKernel
from fmha_ref.gpu.emulator.region_table import RegionTable
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.gpu.emulator.startup import Startup
from fmha_ref.gpu.emulator.steps import lds_order
from fmha_ref.gpu.plan import Dim3
from fmha_ref.problem.errors import FmhaError

_SLICE = 1 << 19  # instructions between two returns to Python, where an interrupt is seen
_LONG_TURN = 1 << 18  # instructions. A wave that polls LDS for another's flag lets it run after so many
_PATIENCE = 16
_TRAPS = {
    state.FLOAT_MODE: (UnknownInstruction, "sets a rounding or denormal mode that is not emulated"),
    state.BUFFER_KIND: (UnknownInstruction, "uses a swizzled or structured buffer descriptor, which is not emulated"),
    state.TENSOR_KIND: (UnknownInstruction, "uses a tensor descriptor of a kind or size that is not emulated"),
    state.HALVES_DIFFER: (
        UnknownInstruction,
        "has other operands in lanes 16 to 31 than in 0 to 15, which gfx11 forbids",
    ),
    state.SCALES_DIFFER: (UnknownInstruction, "has different scales in its lanes, which is not emulated"),
    state.MISALIGNED_ATOMIC: (KernelFault, "makes an atomic access that is not aligned"),
    state.OUTSIDE_SCRATCH: (KernelFault, "reaches outside the lane's scratch memory"),
    state.WILD_JUMP: (KernelFault, "jumps to an address that holds no instruction"),
    state.TRAP_INSTRUCTION: (KernelFault, "stops the launch, as a failed assertion does"),
}
_LOGS = {  # the entries of each log, how many it holds, and the field that counts them
    "accesses": (state.ACCESS, state.MAX_ACCESSES, "access_count"),
    "data": (np.dtype(np.uint8), state.MAX_DATA + 4, "data_count"),
    "early_reads": (state.ACCESS, state.MAX_ACCESSES, "early_count"),
    "samples": (state.SAMPLE, state.MAX_SAMPLES, "sample_count"),
    "hazards": (state.HAZARD, state.MAX_HAZARDS, "hazard_count"),
}


def _words(*shape: int) -> np.ndarray:
    """Uninitialised, and starting on a cache line."""
    spare = np.empty(math.prod(shape) + 32, np.uint32)
    return spare[-spare.ctypes.data % 64 // 4 :][: spare.size - 32].reshape(shape)


@dataclass(frozen=True)
class Launch:
    """What the workgroups of a launch share."""

    program: DecodedKernel
    startup: Startup
    regions: RegionTable
    settings: EmulatorSettings
    passes_on: tuple[int, int] = (0, 0)  # the addresses of the buffer whose read starts a pass
    spare_reads: bool = False
    history: np.ndarray = field(default_factory=lambda: np.zeros(1, state.HISTORY))
    cancelled: threading.Event = field(default_factory=threading.Event)


class WorkgroupRunner:
    """Registers, LDS and logs. They are allocated once, and used for one workgroup after another."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.program = program = launch.program
        self.steps = program.steps
        startup = launch.startup
        self.waves = startup.waves.copy()
        self.groups = np.zeros(1, state.GROUP)
        self.state = self.groups[0]
        count = len(self.waves)
        self._vectors = _words(count, program.rows + 3, state.LANES)  # a step may read past a register
        self._scratch = _words(count, state.LANES * startup.scratch_bytes // 4 + 1)
        self._marks = np.empty((count, state.SCALARS + program.rows), state.MARK)
        self._lds = _words(startup.lds_bytes // 4)
        self._shadow = _words(2 * lds_order.STAMPS * self._lds.size * launch.settings.races)
        self._newest_hazards = np.zeros(len(program.instructions), np.int32)
        self._logs = {name: np.empty(most, dtype) for name, (dtype, most, _) in _LOGS.items()}
        self._fresh_waves = startup.waves.copy()
        for name, memory in (("vectors", self._vectors), ("scratch", self._scratch), ("marks", self._marks)):
            self._fresh_waves[name] = memory.ctypes.data + memory.strides[0] * self.waves["number"]
        self._fresh_group = self._new_group()
        self.id: Dim3 = (0, 0, 0)
        self.status = state.NEEDS_TURN  # why it last stopped
        self.failure: FmhaError | None = None

    def _new_group(self) -> np.ndarray:
        launch = self.launch
        fields = {
            "turn": 1 if launch.settings.waves == "lockstep" else _LONG_TURN,
            "patience": _PATIENCE,
            "spare_reads": launch.spare_reads,
            "unwritten_lds": launch.settings.unwritten_lds,
            "wave_count": len(self.waves),
            "lds": self._lds.ctypes.data,
            "lds_bytes": self._lds.nbytes,
            "lds_asked": launch.startup.info.lds_bytes + launch.startup.dynamic_lds,
            "shadow": self._shadow.ctypes.data if self._shadow.size else 0,
            "scratch_bytes": launch.startup.scratch_bytes,
            "regions": launch.regions.entries.ctypes.data,
            "pass_low": launch.passes_on[0],
            "pass_high": launch.passes_on[1],
            "newest_hazards": self._newest_hazards.ctypes.data,
            "history": launch.history.ctypes.data,
            "atomic_ftz": NATIVE_ADDS[self.program.gpu.atomic_add].limits[0],
        }
        group = np.zeros(1, state.GROUP)
        for name, value in (fields | {name: log.ctypes.data for name, log in self._logs.items()}).items():
            group[name] = value
        return group

    def start(self, workgroup: Dim3) -> None:
        """Reset everything for this workgroup. Registers, LDS and scratch are poisoned."""
        self.id = workgroup
        self.failure = None
        self.take_logs()
        for memory in (self._vectors, self._scratch, self._lds):
            memory.fill(state.POISON)
        self._shadow.fill(0)
        self._vectors[:, state.TEMPORARIES] = self.launch.startup.thread_ids
        self.waves.view(np.uint8)[:] = self._fresh_waves.view(np.uint8)
        self.launch.startup.set_ids(self.waves, workgroup)
        self.groups.view(np.uint8)[:] = self._fresh_group.view(np.uint8)

    def advance(self) -> None:
        """Run until the workgroup ends, fails, polls, or needs its turn or room in its logs."""
        try:
            with ieee_mode():
                while not self.launch.cancelled.is_set() and self._run_slice():
                    pass
        except FmhaError as failure:  # it counts only if the workgroup read nothing stale
            self.failure = failure

    def take_logs(self) -> dict[str, np.ndarray]:
        """Empty the logs. Their entries last until the workgroup runs on."""
        logs = {name: self._logs[name][: self.state[counter]] for name, (_, _, counter) in _LOGS.items()}
        self._newest_hazards[logs["hazards"]["instruction"]] = 0
        for _, _, counter in _LOGS.values():
            self.state[counter] = 0
        self.state["committed"] = 0
        return logs

    def endless(self, reason: str) -> EndlessLoop:
        """The error for a workgroup that does not end."""
        return EndlessLoop(f"{self._name()} seems to loop endlessly: {reason}. {self._positions()}")

    def _run_slice(self) -> bool:
        """Run for a while. Returns whether the workgroup can go on at once."""
        limit = self.launch.settings.max_instructions
        self.state["deadline"] = min(self.state["executed"] + _SLICE, limit + 1)
        self.status = core.run(self.groups, self.waves, self.steps)
        if self.status == state.UNMAPPED:
            if not self.launch.regions.map(int(self.state["wanted"]), self._where, bool(self.state["exclusive"])):
                self.status = state.NEEDS_TURN
        elif self.status == state.TRAPPED:
            raise self._trap()
        elif self.status == state.DEADLOCKED:
            raise Deadlock(f"{self._name()} waits at a barrier that never completes. {self._positions()}")
        elif self.status != state.FINISHED and self.state["executed"] > limit:
            raise self.endless(f"it passed {limit} instructions")
        return self.status in (state.UNMAPPED, state.OUT_OF_TIME)

    def _instruction(self, wave: int) -> int:
        return int(self.steps["instruction"][self.waves["pc"][wave]])

    def _name(self) -> str:
        return f"workgroup {self.id} of {self.program.code.label}"

    def _where(self) -> str:
        wave = int(self.state["current"])
        return f"wave {wave} of {self._name()}, at {self._place(self._instruction(wave))},"

    def _place(self, instruction: int) -> str:
        source = self.program.source_of(instruction)
        return self.program.describe(instruction) + f" ({source})" * bool(source)

    def _positions(self) -> str:
        places: dict[int, list[str]] = {}
        for wave in np.flatnonzero(self.waves["ended"] == 0).tolist():
            places.setdefault(self._instruction(wave), []).append(str(wave))
        return "; ".join(f"Wave {', '.join(waves)} at {self._place(at)}" for at, waves in places.items())

    def _trap(self) -> FmhaError:
        if self.state["trap"] == state.NOT_DECODED:
            lacking = self.program.refusals[self._instruction(int(self.state["current"]))]
            return UnknownInstruction(f"{self._where()} cannot go on: the emulator does not know {lacking}")
        kind, reason = _TRAPS[int(self.state["trap"])]
        return kind(f"{self._where()} {reason}")
