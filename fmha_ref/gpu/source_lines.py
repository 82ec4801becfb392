"""What a code object's DWARF says: the source line of an instruction, and the types of a kernel's parameters."""

import io
import re
from bisect import bisect_right
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from fmha_ref.gpu.code_object import CodeObject, KernelInfo

# Code from these files is inlined into a kernel. The line that the user wants is that of the call.
_LIBRARIES = re.compile(r"/triton/(language|experimental)/|/ziglang/|/fmha_\w+\.h$|/include/hip/")
_NUMBERS = {2: int, 4: float, 5: int, 6: int, 7: int, 8: int}  # by DW_ATE: boolean, float, then the integers
_SAME_TYPE = tuple(
    f"DW_TAG_{tag}" for tag in ("formal_parameter", "typedef", "const_type", "volatile_type", "restrict_type")
)
_Dwarf = Any  # one of pyelftools's objects


class _Line(NamedTuple):
    file: str
    number: int


class _Call(NamedTuple):
    """Addresses whose code was inlined, and the line of the call."""

    addresses: range
    line: _Line


def source_line(code: CodeObject, address: int) -> str | None:
    """`file:line`, or None if the object does not say."""
    starts, lines, calls = _tables(code)
    row = bisect_right(starts, address) - 1
    if row < 0 or (own := lines[row]) is None:
        return None
    frames = [own, *(call.line for call in reversed(calls) if address in call.addresses)]  # from the inside out
    line = next((frame for frame in frames if not _LIBRARIES.search(frame.file)), own)
    return f"{line.file}:{line.number}" if line.number else None


class WordPointer:
    """The type of a parameter such as `float*` or `int*`."""


def parameter_types(code: CodeObject, kernel: KernelInfo) -> list[type | None]:
    """For each parameter: int, float, WordPointer, or else None. It is empty if the object does not say."""
    return _parameters(code).get(kernel.descriptor.entry, [])


def _dwarf(code: CodeObject) -> _Dwarf:
    from elftools.elf.elffile import ELFFile

    return ELFFile(io.BytesIO(code.image)).get_dwarf_info(relocate_dwarf_sections=False, follow_links=False)


@lru_cache(maxsize=32)
def _parameters(code: CodeObject) -> dict[int, list[type | None]]:
    """By a function's address."""
    found = {}
    with suppress(Exception):  # as in `_tables`
        for unit in _dwarf(code).iter_CUs():
            for function in unit.iter_DIEs():
                if function.tag == "DW_TAG_subprogram" and "DW_AT_low_pc" in function.attributes:
                    parameters = (each for each in function.iter_children() if each.tag == _SAME_TYPE[0])
                    found[function.attributes["DW_AT_low_pc"].value] = list(map(_parameter_type, parameters))
    return found


def _unqualified(entry: _Dwarf) -> _Dwarf:
    while entry.tag in _SAME_TYPE and "DW_AT_type" in entry.attributes:
        entry = entry.get_DIE_from_attribute("DW_AT_type")
    return entry


def _parameter_type(entry: _Dwarf) -> type | None:
    entry = _unqualified(entry)
    if entry.tag == "DW_TAG_pointer_type" and "DW_AT_type" in entry.attributes:
        element = _unqualified(entry.get_DIE_from_attribute("DW_AT_type"))
        is_word = element.tag == "DW_TAG_base_type" and element.attributes["DW_AT_byte_size"].value == 4
        return WordPointer if is_word else None
    return _NUMBERS.get(entry.attributes["DW_AT_encoding"].value) if entry.tag == "DW_TAG_base_type" else None


@lru_cache(maxsize=32)
def _tables(code: CodeObject) -> tuple[list[int], list[_Line | None], list[_Call]]:
    rows: dict[int, _Line | None] = {}
    calls: list[_Call] = []
    try:
        dwarf = _dwarf(code)
        for unit in dwarf.iter_CUs():
            program = dwarf.line_program_for_CU(unit)
            files = _files(unit, program)
            rows |= _rows(program, files)
            calls += _calls(dwarf, unit, files)
    except Exception:  # Damaged tables raise whatever a field first leads to. A finding stands without its line.
        return [], [], []
    return sorted(rows), [rows[address] for address in sorted(rows)], calls


def _files(unit: _Dwarf, program: _Dwarf) -> dict[int, str]:
    """By number. Before DWARF 5, files and folders count from 1."""
    first = int(program["version"] < 5)
    home = unit.get_top_DIE().attributes.get("DW_AT_comp_dir")
    folders = [b""] * first + list(program["include_directory"])
    paths = ((home.value if home else b"", folders[file.dir_index], file.name) for file in program["file_entry"])
    named = (PurePosixPath(*(part.decode(errors="replace") for part in parts)) for parts in paths)
    return dict(enumerate(map(str, named), first))


def _rows(program: _Dwarf, files: dict[int, str]) -> dict[int, _Line | None]:
    states = (entry.state for entry in program.get_entries() if entry.state)
    return {state.address: None if state.end_sequence else _Line(files[state.file], state.line) for state in states}


def _calls(dwarf: _Dwarf, unit: _Dwarf, files: dict[int, str]) -> list[_Call]:
    """Each follows the calls that it lies in."""
    calls = []
    unit_start = unit.get_top_DIE().attributes.get("DW_AT_low_pc")
    for entry in unit.iter_DIEs():
        if entry.tag != "DW_TAG_inlined_subroutine":
            continue
        values = {name.removeprefix("DW_AT_"): attribute.value for name, attribute in entry.attributes.items()}
        line = _Line(files.get(values.get("call_file", -1), ""), values.get("call_line", 0))
        if "low_pc" in values:
            calls.append(_Call(range(values["low_pc"], values["low_pc"] + values["high_pc"]), line))
            continue
        base = unit_start.value if unit_start else 0
        for part in dwarf.range_lists().get_range_list_at_offset(values["ranges"], cu=unit):
            if hasattr(part, "base_address"):
                base = part.base_address
            else:
                origin = 0 if part.is_absolute else base
                calls.append(_Call(range(origin + part.begin_offset, origin + part.end_offset), line))
    return calls
