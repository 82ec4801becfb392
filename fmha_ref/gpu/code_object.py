"""An AMDGPU code object (`.co`, `.hsaco`): its ELF image, its metadata note and its kernel descriptors.

The layouts are those of LLVM's AMDGPUUsage, code object versions 4 to 6.
"""

import io
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fmha_ref.arith.gpus import GPUS
from fmha_ref.problem.errors import BadInput, missing_extra

if TYPE_CHECKING:
    from elftools.elf.elffile import ELFFile

MAX_BYTES = 1 << 28
_METADATA_NOTE = 32  # NT_AMDGPU_METADATA
_POINTER_RELOCATIONS = (3, 13)  # R_AMDGPU_ABS64 and R_AMDGPU_RELATIVE64
_EXECUTABLE = 1  # PF_X
_MACHINES = {gpu.elf_machine: name for name, gpu in GPUS.items()}


class Argument(NamedTuple):
    """A kernel's argument, and the bytes that it has in the argument segment."""

    kind: str
    offset: int
    size: int
    name: str = ""


class KernelDescriptor(NamedTuple):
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
    """How many of those bytes the caller passes."""
    explicit: tuple[Argument, ...]
    """The arguments that the caller passes."""
    hidden: tuple[Argument, ...]
    """The arguments that the runtime fills in: `hidden_block_count_x` and the like."""
    lds_bytes: int
    scratch_bytes: int
    """For each lane."""
    wave_size: int
    max_workgroup_size: int
    descriptor: KernelDescriptor

    @property
    def plain_name(self) -> str:
        """Its name without C++'s namespaces, template arguments and parameters."""
        name = self.name
        rest = re.sub("^_ZN?L?", "", name, count=1) if name.startswith("_Z") else ""
        while found := re.match(r"L?(\d+)", rest):
            end = found.end() + int(found[1])
            name, rest = rest[found.end() : end], rest[end:] if self.name.startswith("_ZN") else ""
        return name


class Segment(NamedTuple):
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
    loaded: bytes = field(repr=False, compare=False)
    """The segments as the loader maps them, indexed by address."""
    pointers: tuple[tuple[int, int], ...] = field(default=(), repr=False, compare=False)
    """The places where the loader writes an address within the object, each with that address."""
    variables: tuple[range, ...] = field(default=(), repr=False, compare=False)
    """The addresses of its `__device__` variables."""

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

    def kernel(self, name: str | None = None) -> KernelInfo:
        """The kernel of that symbol, or of that name in C++; without a name, the only one."""
        if name and name in self.kernels:
            return self.kernels[name]
        found = [kernel for kernel in self.kernels.values() if name in (None, kernel.plain_name)]
        if len(found) != 1:
            wanted = "no single kernel" if found or name is None else "no kernel"
            raise BadInput(
                f"{self.label} has {wanted} {name or ''}".strip() + f". It holds: {', '.join(self.kernels) or 'none'}"
            )
        return found[0]

    def relocated(self, base: int) -> bytearray:
        """A new copy of `loaded`, for the address `base`."""
        loaded = bytearray(self.loaded)
        for place, address in self.pointers:
            loaded[place : place + 8] = ((base + address) % 2**64).to_bytes(8, "little")
        return loaded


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
        parts = list(elf.iter_segments("PT_LOAD"))
        loaded = _loaded(image, [Segment(part["p_vaddr"], part["p_offset"], part["p_filesz"]) for part in parts])
        loaded = loaded.ljust(min(max(part["p_vaddr"] + part["p_memsz"] for part in parts), MAX_BYTES), b"\0")
        code = next((part for part in parts if part["p_flags"] & _EXECUTABLE), None)
        if code is None:
            raise BadInput(f"{label} holds no kernel")
        text = Segment(code["p_vaddr"], code["p_offset"], code["p_filesz"] & ~3)
        table = list(elf.get_section_by_name(".dynsym").iter_symbols())
        symbols = {symbol.name: symbol["st_value"] for symbol in table}
        relocations = (entry for section in elf.iter_sections("SHT_RELA") for entry in section.iter_relocations())
        pointers = tuple(
            (entry["r_offset"], table[entry["r_info_sym"]]["st_value"] + entry["r_addend"])
            for entry in relocations
            if entry["r_info_type"] in _POINTER_RELOCATIONS
        )
        variables = tuple(_variables(elf))
        kernels = [_kernel(entry, loaded, symbols[entry[".symbol"]], text) for entry in metadata["amdhsa.kernels"]]
        arch = _arch(elf["e_flags"] & 0xFF, metadata)
    except BadInput:
        raise
    except Exception as error:  # the two parsers raise whatever a damaged field first leads to
        raise BadInput(f"{label} is a corrupt code object ({type(error).__name__}: {error})") from error
    by_name = {kernel.name: kernel for kernel in kernels}
    return CodeObject(label, arch, by_name, image, text, loaded, pointers, variables)


def _variables(elf: "ELFFile") -> Iterator[range]:
    """A stripped object has lost the symbols of some, so there each writable section counts as one."""
    sections = {number: each for number, each in enumerate(elf.iter_sections()) if each.name in (".data", ".bss")}
    table: Any = elf.get_section_by_name(".symtab")
    if table is None:
        yield from (range(each["sh_addr"], each["sh_addr"] + each["sh_size"]) for each in sections.values())
    elif sections:
        symbols = (symbol for symbol in table.iter_symbols() if symbol["st_shndx"] in sections)
        yield from (range(symbol["st_value"], symbol["st_value"] + symbol["st_size"]) for symbol in symbols)


def _arch(machine: int, metadata: Mapping[str, object]) -> str:
    """The note of a kernel that was written in assembly may name no target, so the ELF header comes first."""
    named = str(metadata.get("amdhsa.target", "")).partition("--")[2].partition(":")[0]
    return _MACHINES.get(machine) or named or f"EF_AMDGPU_MACH {machine:#x}"


def _loaded(image: bytes, segments: list[Segment]) -> bytes:
    loaded = bytearray()
    for address, offset, size in segments:
        if offset + size > len(image) or address + size > MAX_BYTES:
            raise ValueError("a segment reaches past the end of the file")
        loaded = loaded.ljust(address + size, b"\0")
        loaded[address : address + size] = image[offset : offset + size]
    return bytes(loaded)


def _kernel(entry: dict[str, Any], loaded: bytes, address: int, text: Segment) -> KernelInfo:
    """From a kernel's metadata, and the descriptor at `address`."""
    lds, scratch, to_entry, rsrc3, rsrc1, rsrc2, properties, preload = struct.unpack_from(
        "<II8xq20xIIIHH4x", loaded, address
    )
    if not 0 <= address + to_entry - text.address < text.size:
        raise ValueError("a kernel starts outside the code")
    arguments = [
        Argument(str(arg[".value_kind"]), int(arg[".offset"]), int(arg[".size"]), str(arg.get(".name", "")))
        for arg in entry.get(".args", [])
    ]
    hidden = tuple(argument for argument in arguments if argument.kind.startswith("hidden"))
    explicit = tuple(argument for argument in arguments if argument not in hidden)
    explicit_end = max((each.offset + each.size for each in explicit), default=0)
    kernarg_bytes = int(entry[".kernarg_segment_size"])
    ends = [kernarg_bytes, *(value for each in arguments for value in (each.offset, each.size))]
    if not all(0 <= end <= 1 << 16 for end in ends):
        raise ValueError("a kernel's arguments have an impossible size")
    return KernelInfo(
        name=entry[".symbol"].removesuffix(".kd"),
        kernarg_bytes=kernarg_bytes,
        explicit_bytes=explicit_end if hidden else kernarg_bytes,
        explicit=explicit,
        hidden=hidden,
        lds_bytes=lds,
        scratch_bytes=scratch,
        wave_size=int(entry[".wavefront_size"]),
        max_workgroup_size=int(entry[".max_flat_workgroup_size"]),
        descriptor=KernelDescriptor(address + to_entry, rsrc1, rsrc2, rsrc3, properties, preload),
    )
