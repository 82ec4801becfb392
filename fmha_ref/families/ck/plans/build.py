"""Compiles one CK kernel into a code object, with AITER's flags."""

from dataclasses import dataclass
from pathlib import Path

from fmha_ref.families.ck.plans.split_kv import one_kernel
from fmha_ref.families.ck.plans.tree import Tree
from fmha_ref.gpu.compiler import compile_hip, compiler_identity
from fmha_ref.gpu.store import digest, entries, stored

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
# config.hpp overwrites this macro, so -D cannot set it.
_RAW_ATOMICS = """#include "ck_tile/core/config.hpp"
#undef CK_TILE_USE_AMD_BUFFER_ATOMIC_ADD_FLOAT
#define CK_TILE_USE_AMD_BUFFER_ATOMIC_ADD_FLOAT 0
"""


@dataclass(frozen=True, kw_only=True)
class Instance:
    """One kernel of CK's generator, by name, and the switches that decide its machine code."""

    name: str
    stage: str  # forward, combine, dot_do_o, dq_dk_dv or convert_dq
    arch: str
    fused: bool = True  # every product of an exponent or a rescale is part of an fma
    bf16_cast: str = "nearest_even"
    raw_atomics: bool = False
    split_kv: str = ""  # in a split-KV stage, the template arguments of the one kernel to build

    @property
    def api(self) -> str:
        """The generator's name for the API that the kernel belongs to."""
        if self.split_kv:
            return "fwd_splitkv"
        return "fwd" if self.stage == "forward" else "bwd"

    @property
    def v3(self) -> bool:
        """Whether this is gfx950's hand-scheduled forward, which has its own kernel class, arguments and grid."""
        return "_trload_v3_" in self.name

    def source(self, tree: Tree) -> str:
        """The C++ source of this kernel alone."""
        text = tree.instance_source(self.name, self.api, self.stage, self.arch).read_text()
        return one_kernel(text, self.split_kv) if self.split_kv else text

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


def build_instance(tree: Tree, instance: Instance) -> Path:
    """The path of the kernel's code object, which is built on first use and then cached."""
    source = instance.source(tree)
    if instance.raw_atomics and instance.stage == "dq_dk_dv":
        source = _with_raw_atomics(source)
    file_name = f"{instance.name}.co"

    def build(folder: Path) -> None:
        (folder / "instance.cpp").write_text(source)
        (folder / "flags.txt").write_text(" ".join([instance.arch, *instance.flags]) + "\n")
        compile_hip(folder / "instance.cpp", folder / file_name, instance.arch, [*tree.includes, *instance.flags])

    key = digest(compiler_identity(), tree.identity, instance.arch, instance.name, source, *instance.flags)
    return stored("ck", key, build, f"building {instance.name} for {instance.arch} (up to a minute, once)") / file_name


def built_objects() -> list[Path]:
    """The code objects in the cache."""
    return sorted((path for entry in entries("ck") for path in entry.glob("*.co")), key=lambda path: path.name)


def _with_raw_atomics(source: str) -> str:
    """Switch buffer atomics off, also in a generated source that switches them on itself, as some do for gfx11."""
    return _RAW_ATOMICS + source.replace("BUFFER_ATOMIC_ADD_FLOAT 1", "BUFFER_ATOMIC_ADD_FLOAT 0")
