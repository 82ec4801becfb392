"""An AMDGPU code object (`.co`, `.hsaco`): its ELF image, its metadata note and its kernel descriptors.

The layouts are those of LLVM's AMDGPUUsage, code object versions 4 to 6.
"""

import hashlib
import io
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fmha_ref.arith.gpus import GPUS
from fmha_ref.problem.errors import BadInput, missing_extra

MAX_BYTES = 1 << 28
_METADATA_NOTE = 32  # NT_AMDGPU_METADATA
_EXECUTABLE = 1  # PF_X
_MACHINES = {gpu.elf_machine: name for name, gpu in GPUS.items()}


@dataclass(frozen=True)
class HiddenArgument:
    """An argument that the runtime, not the caller, fills in: `hidden_block_count_x` and the like."""

    kind: str
    offset: int
    size: int


@dataclass(frozen=True)
class KernelDescriptor:
    """The registers and flags that decide the state in which a wave starts."""

    entry: int
    """The address of the first instruction."""
    rsrc1: int
    rsrc2: int
    rsrc3: int
    properties: int
    preload: int


@dataclass(frozen=True)
class KernelInfo:
    """One kernel's entry in the metadata, and its descriptor."""

    name: str
    kernarg_bytes: int
    """The whole argument segment, hidden arguments included."""
    explicit_bytes: int
    """The end of the last argument that the caller passes."""
    hidden: tuple[HiddenArgument, ...]
    lds_bytes: int
    scratch_bytes: int
    """For each lane."""
    wave_size: int
    max_workgroup_size: int
    descriptor: KernelDescriptor


@dataclass(frozen=True)
class Segment:
    """Bytes that the loader maps, and where they lie in the file."""

    address: int
    offset: int
    size: int


@dataclass(frozen=True)
class CodeObject:
    """A parsed file of machine code. Make one with `load`."""

    label: str
    """What messages call it: the file's name."""
    arch: str
    kernels: Mapping[str, KernelInfo] = field(compare=False)
    image: bytes = field(repr=False)
    text: Segment = field(repr=False)
    segments: tuple[Segment, ...] = field(repr=False)

    @classmethod
    def load(cls, source: Path | str | bytes, label: str | None = None) -> "CodeObject":
        """Read a file, or the bytes of one."""
        if isinstance(source, bytes):
            return _parse(source, label or "the code object")
        path = Path(source)
        try:
            if path.stat().st_size > MAX_BYTES or not path.is_file():
                raise BadInput(f"{path} is no code object: expected a file of at most {MAX_BYTES >> 20} MiB")
            image = path.read_bytes()
        except OSError as error:
            raise BadInput(f"cannot read the code object {path}: {error.strerror}") from error
        return _parse(image, label or path.name)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the file, in hexadecimal."""
        return hashlib.sha256(self.image).hexdigest()

    def kernel(self, name: str | None = None) -> KernelInfo:
        """The kernel of that symbol name; without a name, the only one."""
        if name is None and len(self.kernels) == 1:
            return next(iter(self.kernels.values()))
        if name is None or name not in self.kernels:
            wanted = "no single kernel" if name is None else f"no kernel {name}"
            raise BadInput(f"{self.label} has {wanted}. It holds: {', '.join(self.kernels) or 'none'}")
        return self.kernels[name]


def _parse(image: bytes, label: str) -> CodeObject:
    try:
        import msgpack
        from elftools.elf.elffile import ELFFile
    except ImportError as error:
        raise missing_extra("kernels", "Reading a code object") from error
    if image.startswith((b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB")):
        raise BadInput(f"{label} is an offload bundle. Take the code object out with clang-offload-bundler --unbundle")
    if not image.startswith(b"\x7fELF"):
        raise BadInput(f"{label} is not a code object: it does not start as an ELF file")
    try:
        elf: Any = ELFFile(io.BytesIO(image))
        if elf["e_machine"] != "EM_AMDGPU" or elf["e_type"] != "ET_DYN":
            raise BadInput(f"{label} is not a linked AMDGPU code object: it is {elf['e_type']} for {elf['e_machine']}")
        notes = (note for part in elf.iter_segments("PT_NOTE") for note in part.iter_notes())
        note = next((note for note in notes if note["n_type"] == _METADATA_NOTE), None)
        if note is None:
            raise ValueError("it has no metadata note")
        metadata = msgpack.unpackb(bytes(note["n_descdata"]), strict_map_key=False)
        segments = tuple(
            _segment(image, part["p_vaddr"], part["p_offset"], part["p_filesz"])
            for part in elf.iter_segments("PT_LOAD")
        )
        code = next(part for part in elf.iter_segments("PT_LOAD") if part["p_flags"] & _EXECUTABLE)
        text = _segment(image, code["p_vaddr"], code["p_offset"], code["p_filesz"] & ~3)
        symbols = {symbol.name: symbol["st_value"] for symbol in elf.get_section_by_name(".dynsym").iter_symbols()}
        kernels = [_kernel(entry, image, segments, symbols, text) for entry in metadata["amdhsa.kernels"]]
        arch = _arch(elf["e_flags"] & 0xFF, metadata)
    except BadInput:
        raise
    except Exception as error:  # the two parsers raise whatever a damaged field first leads to
        raise BadInput(f"{label} is a corrupt code object ({type(error).__name__}: {error})") from error
    return CodeObject(label, arch, {kernel.name: kernel for kernel in kernels}, image, text, segments)


def _arch(machine: int, metadata: Mapping[str, object]) -> str:
    """The note of a kernel that was written in assembly may name no target, so the ELF header comes first."""
    named = str(metadata.get("amdhsa.target", "")).partition("--")[2].partition(":")[0]
    return _MACHINES.get(machine) or named or f"EF_AMDGPU_MACH {machine:#x}"


def _segment(image: bytes, address: int, offset: int, size: int) -> Segment:
    if offset + size > len(image) or address + size > MAX_BYTES:
        raise ValueError("a segment reaches past the end of the file")
    return Segment(address, offset, size)


def _kernel(
    entry: dict[str, Any], image: bytes, segments: tuple[Segment, ...], symbols: dict[str, int], text: Segment
) -> KernelInfo:
    address = symbols[entry[".symbol"]]
    home = next(segment for segment in segments if 0 <= address - segment.address <= segment.size - 64)
    lds, scratch, to_entry, rsrc3, rsrc1, rsrc2, properties, preload = struct.unpack_from(
        "<II8xq20xIIIHH4x", image, home.offset + address - home.address
    )
    if not 0 <= address + to_entry - text.address < text.size:
        raise ValueError("a kernel starts outside the code")
    arguments = [(str(arg[".value_kind"]), int(arg[".offset"]), int(arg[".size"])) for arg in entry.get(".args", [])]
    hidden = tuple(HiddenArgument(*argument) for argument in arguments if argument[0].startswith("hidden"))
    explicit = max((offset + size for kind, offset, size in arguments if not kind.startswith("hidden")), default=0)
    kernarg_bytes = int(entry[".kernarg_segment_size"])
    ends = [kernarg_bytes, *(value for _, offset, size in arguments for value in (offset, size))]
    if not all(0 <= end <= 1 << 16 for end in ends):
        raise ValueError("a kernel's arguments have an impossible size")
    return KernelInfo(
        name=entry[".symbol"].removesuffix(".kd"),
        kernarg_bytes=kernarg_bytes,
        explicit_bytes=explicit,
        hidden=hidden,
        lds_bytes=lds,
        scratch_bytes=scratch,
        wave_size=int(entry[".wavefront_size"]),
        max_workgroup_size=int(entry[".max_flat_workgroup_size"]),
        descriptor=KernelDescriptor(address + to_entry, rsrc1, rsrc2, rsrc3, properties, preload),
    )
