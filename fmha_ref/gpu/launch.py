"""`launch`: one kernel on a caller's arrays. It makes a plan, and runs that as the plans of modelled kernels run."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fmha_ref.atomics.host_arrays import ArrayMemory, ArrayOwners, HostArray
from fmha_ref.atomics.report import Finding, MemoryReport
from fmha_ref.gpu.arguments import Field, fields_of, packed, pointed_to
from fmha_ref.gpu.code_object import CodeObject, KernelInfo
from fmha_ref.gpu.compiler import compile_users_source
from fmha_ref.gpu.device.device import Device
from fmha_ref.gpu.device.guarded import GuardedRun
from fmha_ref.gpu.emulator.device import run_plan
from fmha_ref.gpu.emulator.errors import KernelStopped
from fmha_ref.gpu.emulator.instruction_sets import emulated_gpu
from fmha_ref.gpu.emulator.settings import EmulatorSettings, Waves
from fmha_ref.gpu.plan import Bases, Dim3, KernelLaunch, Plan
from fmha_ref.problem.errors import BadInput, NotModelled, Unavailable
from fmha_ref.problem.printing import ShownAsText, shortened

_HIP_SUFFIXES = (".hip", ".cu", ".cpp", ".cc", ".cxx")


@dataclass(frozen=True, kw_only=True)
class Launched(ShownAsText):
    """What one launch did, besides changing its arrays."""

    kernel: str
    arch: str
    grid: Dim3
    block: Dim3
    memory: MemoryReport
    backend: str = "emulator"
    instructions: int | None = None  # counted once for each wave, on the emulator
    assumed: tuple[str, ...] = ()  # its opcodes whose last bit has not been measured on a GPU
    config: str | None = None  # what Triton compiled it with

    @property
    def title(self) -> str:
        """The kernel and its configuration."""
        return self.kernel + f" ({self.config})" * bool(self.config)

    def __str__(self) -> str:
        lines = [f"{self.title} on {self.arch} ({self.backend}): grid {self.grid}, block {self.block}"]
        return "\n".join([*lines, *notes_on(self.assumed), str(self.memory)])


def notes_on(assumed: Sequence[str]) -> list[str]:
    """The line of a report that names the assumed instructions, if there are any."""
    return [f"not measured on a GPU, so their last bit may differ: {', '.join(assumed)}"] if assumed else []


@dataclass(frozen=True)
class Call:
    """A kernel with its sizes and arguments."""

    code: CodeObject
    kernel: KernelInfo
    grid: Dim3
    block: Dim3
    lds: int
    fields: Sequence[Field] = field(repr=False)
    spare_reads: bool = False  # see `KernelLaunch`

    @property
    def arrays(self) -> list[HostArray]:
        """The arguments that are arrays, and then the storages of which an argument holds an address."""
        arrays = [value for _, value in self.fields if isinstance(value, HostArray)]
        longs = [
            int.from_bytes(value, "little") for _, value in self.fields if isinstance(value, bytes) and len(value) == 8
        ]
        return [*arrays, *pointed_to(arrays, longs)]

    def plan(self, memory: ArrayMemory, stage: str) -> Plan:
        """Findings name the launch `stage`."""

        def pack(bases: Bases) -> bytes:
            addresses = {
                array: bases[name] + array.address + tensor.shift - tensor.allocation.base
                for name, tensor in memory.tensors.items()
                for array in tensor.arrays
            }
            return packed(self.fields, self.kernel.explicit_bytes, addresses)

        one = KernelLaunch(
            stage=stage,
            code=self.code,
            kernel=self.kernel.name,
            grid=self.grid,
            block=self.block,
            lds=self.lds,
            spare_reads=self.spare_reads,
            pack=pack,
        )
        return Plan(memory, (one,), ArrayOwners())

    def emulate(
        self, memory: ArrayMemory, settings: EmulatorSettings, config: str | None = None, stage: str = ""
    ) -> Launched:
        """Run it on the emulator."""
        stage = stage or self.kernel.plain_name
        emulated = run_plan(self.plan(memory, stage), settings)
        _check_read_only(memory, stage)
        run = emulated.runs[stage]
        return Launched(
            **self._described(),
            memory=emulated.report,
            instructions=run.instructions,
            assumed=run.program.assumed,
            config=config,
        )

    def stopped(self, error: KernelStopped, config: str, stage: str) -> Launched:
        """What to report of a launch that did not reach its end."""
        stop = Finding(error.kind, "memory", stage, 1, fix=str(error))
        return Launched(**self._described(), memory=MemoryReport.of([*error.findings, stop], {}, {}), config=config)

    def run_on(self, device: Device) -> Launched:
        """Run it on a GPU, between guard regions."""
        memory = ArrayMemory(self.arrays, apart=False)
        for tensor in memory.tensors.values():
            if any(array.keeps_address for array in tensor.arrays):
                raise NotModelled(f"the hip backend cannot follow an address that is stored in memory: {tensor.name}")
            if len({array.is_output for array in tensor.arrays}) > 1:
                raise NotModelled(f"{tensor.name} share elements, so on a GPU neither can be Out, which is poisoned")
        report = GuardedRun(device, self.plan(memory, self.kernel.plain_name)).run()
        _check_read_only(memory, self.kernel.plain_name)
        return Launched(**self._described(), memory=report, backend="hip")

    def _described(self) -> dict:
        return {"kernel": self.kernel.plain_name, "arch": self.code.arch, "grid": self.grid, "block": self.block}


def _check_read_only(memory: ArrayMemory, kernel: str) -> None:
    if changed := memory.changed_read_only():
        raise BadInput(f"{kernel} writes to {changed[0]}, which is read-only. That array has not been changed")


def launch(
    code: str | Path | bytes,
    *,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[object] | Mapping[str, object] = (),
    lds: int = 0,
    symbol: str | None = None,
    arch: str | None = None,
    flags: Sequence[str] = (),
    backend: str = "emulator",
    waves: Waves = "lockstep",
    threads: int | None = None,
    max_instructions: int = EmulatorSettings.max_instructions,
) -> Launched:
    """Run one kernel on these arrays, which it changes in place. `memory.faults` of the result has the findings.

    code: a code object or its bytes, a HIP or assembly file, or HIP source as text.
    grid, block: up to three sizes each, in workgroups and in threads.
    args: a list, or a dict by the names in the object's metadata. A numpy array or torch tensor is passed as a pointer,
        and `Out(array)` must be written whole. A tuple is a struct, and None a null pointer.
    lds: bytes of dynamic LDS, as for `extern __shared__`.
    symbol: the kernel, if there are several.
    arch, flags: the GPU for which source is built, and more flags for clang.
    backend: `emulator`, or `hip` for this machine's GPU.
    waves, threads, max_instructions: as in `--backend emulator`.
    """
    settings = EmulatorSettings(waves=waves, threads=threads, max_instructions=max_instructions)
    sizes = _sizes("grid", grid), _sizes("block", block), _sizes("lds", [lds])[0]

    def call_for(arch: str | None) -> Call:
        loaded = _load(code, arch, flags)
        kernel = loaded.kernel(symbol)
        return Call(loaded, kernel, *sizes, fields_of(loaded, kernel, args))

    if backend == "emulator":
        call = call_for(arch and emulated_gpu(arch).name)
        return call.emulate(ArrayMemory(call.arrays), replace(settings, unwritten_lds=_is_hip(code)))
    if backend != "hip":
        raise BadInput(f"a kernel is launched on the backend emulator or hip, not {backend!r}")
    if settings != EmulatorSettings():
        raise BadInput("waves, threads and max_instructions are for the emulator, not for hip")
    with Device("hip") as device:
        if arch not in (None, device.arch):
            raise Unavailable(f"arch is {arch}, but this GPU is a {device.arch} ({device.name})")
        return call_for(device.arch).run_on(device)


def _sizes(name: str, given: int | Sequence[int]) -> Dim3:
    try:
        sizes = [operator.index(size) for size in (given if isinstance(given, Sequence) else [given])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise BadInput(f"{name} takes whole numbers from 0 up, and at most three; not {shortened(given)}")
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z


def _is_text(code: str | Path | bytes) -> bool:
    return isinstance(code, str) and "__global__" in code and "{" in code


def _is_hip(code: str | Path | bytes) -> bool:
    return _is_text(code) or (not isinstance(code, bytes) and Path(code).suffix.lower() in _HIP_SUFFIXES)


def _load(code: str | Path | bytes, arch: str | None, flags: Sequence[str]) -> CodeObject:
    if isinstance(flags, str):
        raise BadInput(f"flags is a list, as in {flags.split()}")
    if isinstance(code, bytes) or not (_is_hip(code) or Path(code).suffix.lower() == ".s"):
        loaded = CodeObject.load(code)
        if arch not in (None, loaded.arch) or flags:
            raise BadInput(
                f"{loaded.label} is already built for {loaded.arch}"
                + (", so it takes no flags" if flags else f", not for {arch}")
            )
        return loaded
    if arch is None:
        raise BadInput('source needs the GPU to build it for, as in arch="gfx942"')
    if _is_text(code):
        return CodeObject.load(compile_users_source(str(code), arch, flags), "source.hip")
    if not Path(code).is_file():
        raise BadInput(f"there is no file {code}")
    return CodeObject.load(compile_users_source(Path(code), arch, flags), Path(code).name)
