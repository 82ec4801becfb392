"""Compiles one CK kernel into a code object, with AITER's flags."""

import re
from dataclasses import dataclass
from pathlib import Path

from fmha_ref.families.ck.instances import ForwardInstance
from fmha_ref.families.ck.plans.tree import CkTree, Wanted
from fmha_ref.gpu.compiler import compile_for_host, compile_hip, compiler_identity
from fmha_ref.gpu.store import digest, entries, stored
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.problem import Problem

LANGUAGE_FLAGS = ("-std=c++20", "-DNDEBUG", "-DCK_TILE_FMHA_FWD_FAST_EXP2=1")
# AITER's own flags, but for its two forced-inlining options: with them, upstream LLVM takes many minutes.
_DEVICE_FLAGS = (
    *("-O3", "-fgpu-flush-denormals-to-zero", "-fno-offload-uniform-block"),
    *("-mllvm", "--lsr-drop-solution=1", "-mllvm", "-enable-post-misched=0"),
    *("-mllvm", "-inline-threshold=1000000", "-mllvm", "-amdgpu-inline-max-bb=0"),
)
# With HIP 7, CK takes the compiler's cast and ignores its own macro unless told otherwise.
_BF16_CAST_FLAGS = {
    "nearest_even": ("-DCK_TILE_FLOAT_TO_BFLOAT16_DEFAULT=0", "-DCK_TILE_USE_LLVM_BUILTIN_BF16=1"),
    "truncate": ("-DCK_TILE_FLOAT_TO_BFLOAT16_DEFAULT=2", "-DCK_TILE_USE_LLVM_BUILTIN_BF16=0"),
    "nearest_away": ("-DCK_TILE_FLOAT_TO_BFLOAT16_DEFAULT=4", "-DCK_TILE_USE_LLVM_BUILTIN_BF16=0"),
}
_APIS = ("fwd_splitkv", "fwd_pagedkv", "batch_prefill", "fwd", "bwd")
# config.hpp overwrites this macro, so -D cannot set it.
_RAW_ATOMICS = """#include "ck_tile/core/config.hpp"
#undef CK_TILE_USE_AMD_BUFFER_ATOMIC_ADD_FLOAT
#define CK_TILE_USE_AMD_BUFFER_ATOMIC_ADD_FLOAT 0
"""
# A generated split-KV file holds several kernels, among which its host code chooses. This ending builds only one.
_UP_TO_TEMPLATE_END = re.compile(r".*?\nstruct instance\b.*?\n\};[^\n]*\s*\}[^\n]*", re.DOTALL)  # and its namespace's
_SPLIT_KV_ENDING = """
using fmha_kernel = instance<{arguments}>::fmha_kernel;
void fmha_launch(const ck_tile::stream_config& s, fmha_fwd_splitkv_args a) {{ instance<{arguments}>::run(s, a); }}
"""


@dataclass(frozen=True, kw_only=True)
class CompileUnit:
    """One kernel of CK's generator, by name, and the switches that decide its machine code."""

    name: str
    stage: str  # forward, combine, dot_do_o, dq_dk_dv or convert_dq
    arch: str
    fused: bool = True  # every product of an exponent or a rescale is part of an fma
    bf16_cast: str = "nearest_even"
    raw_atomics: bool = False
    split_kv: str = ""  # in a split-KV stage, the template arguments of the one kernel to build
    block_n0: int = 0  # in convert_dq, the key tile of the dq_dk_dv before it

    @property
    def api(self) -> str:
        """The function that launches the kernel, without its `fmha_`. The kernel's name begins with that."""
        return next(api for api in _APIS if self.name.startswith(f"fmha_{api}_"))

    @property
    def v3(self) -> bool:
        """Whether this is gfx950's hand-scheduled forward, which has its own kernel class, arguments and grid."""
        return "_trload_v3_" in self.name

    def generated(self, tree: CkTree) -> Path:
        """The generator's file for this kernel, under the tree's own name for it."""
        return tree.instance_source(Wanted(self.name, self.api, self.stage, self.arch, self.block_n0))

    def source(self, tree: CkTree) -> str:
        """The C++ source of this kernel alone."""
        text = self.generated(tree).read_text("utf-8")
        return _one_split_kv_kernel(text, self.split_kv) if self.split_kv else text

    @property
    def flags(self) -> list[str]:
        """The compiler's flags. A switch that cannot affect this stage keeps its default, so specs share builds."""
        casts = "bf16" in self.name and self.stage != "dot_do_o"
        # The SLP vectoriser is what pairs some products into v_pk_mul_f32, and so leaves them unfused.
        vectorise = not self.fused and self.stage in ("forward", "dq_dk_dv")
        return [
            *LANGUAGE_FLAGS,
            *_DEVICE_FLAGS,
            *_BF16_CAST_FLAGS[self.bf16_cast if casts else "nearest_even"],
            *([] if vectorise else ["-fno-slp-vectorize"]),
        ]


def build_unit(tree: CkTree, unit: CompileUnit) -> Path:
    """The path of the kernel's code object, which is built on first use and then cached."""
    source = unit.source(tree)
    if unit.raw_atomics and unit.stage == "dq_dk_dv":
        source = _with_raw_atomics(source)
    name = unit.generated(tree).stem
    file_name = f"{name}.co"

    def build(folder: Path) -> None:
        (folder / "instance.cpp").write_text(source, "utf-8")
        (folder / "flags.txt").write_text(" ".join([unit.arch, *unit.flags]) + "\n")
        with tree.compiling(name):
            compile_hip(folder / "instance.cpp", folder / file_name, unit.arch, [*tree.includes, *unit.flags])

    key = digest(compiler_identity(), tree.build_key(source), unit.arch, name, *unit.flags)
    return stored("ck", key, build, f"building {name} for {unit.arch} (up to a minute, once)") / file_name


def check_syntax(tree: CkTree, source: str) -> None:
    """Raises DoesNotBuild if a header that the source includes does not parse, even one that no kernel uses."""

    def parse(folder: Path) -> None:
        (folder / "all.cpp").write_text(source, "utf-8")
        with tree.compiling("its headers"):
            compile_for_host(folder / "all.cpp", folder / "all.o", [*LANGUAGE_FLAGS, *tree.includes, "-fsyntax-only"])

    stored("ck-syntax", digest(compiler_identity(), tree.headers(source).digest_of_all), parse)


def built_objects() -> list[Path]:
    """The code objects in the cache."""
    return sorted((path for entry in entries("ck") for path in entry.glob("*.co")), key=lambda path: path.name)


def _with_raw_atomics(source: str) -> str:
    """Switch buffer atomics off, also in a generated source that switches them on itself, as some do for gfx11."""
    return _RAW_ATOMICS + source.replace("BUFFER_ATOMIC_ADD_FLOAT 1", "BUFFER_ATOMIC_ADD_FLOAT 0")


def split_kv_arguments(instance: ForwardInstance, problem: Problem) -> dict[str, str]:
    """The template arguments that the host code would choose for each of the two split-KV stages."""
    uneven = problem.varlen or bool(problem.paging) or problem.max_seqlen_k % (instance.splits * instance.bn0) != 0
    plain = instance.hdim_q == 128 and instance.bias == "none" and not instance.mask
    heads_as_rows = plain and problem.host_seqlen_q == 1 and problem.group > 1
    log2_splits = max((instance.splits - 1).bit_length(), 3)
    return {"forward": f"{uneven}, {heads_as_rows}".lower(), "combine": str(log2_splits)}


def _one_split_kv_kernel(source: str, arguments: str) -> str:
    found = _UP_TO_TEMPLATE_END.match(source)
    if not found:
        raise BadInput("this CK generates its split-KV kernels in a form that is not known here")
    template = found[0]
    open_conditions = template.count("\n#if") - template.count("\n#endif")  # a later generator tests the GPU
    return template + _SPLIT_KV_ENDING.format(arguments=arguments) + "#endif\n" * open_conditions
