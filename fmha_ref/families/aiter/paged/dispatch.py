"""Which object AITER runs for a paged decode or for MLA.

Sources: pa_fwd in csrc/py_itfs_cu/asm_pa.cu, asm_mla.cu and asm_mla_v4.cu beside it, and aiter/mla.py (e4048607a5).
"""

import difflib
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from fmha_ref.arith.gpus import gpu_named
from fmha_ref.families.aiter.checkout import source_folder
from fmha_ref.families.aiter.paged import splits
from fmha_ref.families.aiter.paged.host_code import MLA_HOST, MlaCall, MlaLaunch, Refused, Unreadable, follow
from fmha_ref.families.aiter.paged.objects import ARCHS, FOLDERS, Folder, Merge, PagedObject, Row, rows_in, usual_rows
from fmha_ref.families.aiter.releases import release_of
from fmha_ref.families.choice import Choice
from fmha_ref.families.interface import Request
from fmha_ref.families.plans.source_text import bare_code
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import NoKernel, NotModelled
from fmha_ref.problem.problem import Problem

FEATURES = ("paged_kv", "mla", "unequal_hdims", "varlen", "sink_logits")
MOST_DECODE_TOKENS = 8  # With more query tokens, MLA is a prefill unless it is persistent.

_HDIMS: dict[Folder, tuple[int, int]] = {"pa": (128, 128), "mla": (576, 512), "mla_v4": (512, 512)}
_ENTRIES: dict[Folder, str] = {"pa": "pa_fwd_asm", "mla": "mla_decode_fwd", "mla_v4": "mla_decode_fwd_v4_nm"}
_V4_TOKENS = {16: (1, 2, 4), 32: (1,), 64: (1,), 128: (1,)}  # by the number of heads
_FOLDED_HEADS = 16
_PERSISTENT_TILES = (16, 32, 40, 48, 64)


def takes(spec: Spec, problem: Problem) -> bool:
    """Whether this is a call of the paged assembly. A paged prefill, which is in group mode, is CK's."""
    is_decode = not problem.varlen and "paged" not in spec.options  # That option names a kernel of CK's.
    return problem.paging is not None and (problem.paging.v_in_k or is_decode or "object" in spec.options)


def choose(request: Request) -> Choice[PagedObject]:
    """The object that the host of the request's checkout or release picks."""
    host = _Host(request)
    try:
        instance = host.choose()
    except NoKernel as error:
        return Choice(None, path=tuple(host.path), cause=f"AITER's {_ENTRIES[host.folder]} has no kernel: {error}")
    doubts = tuple(dict.fromkeys(host.doubts))
    return Choice(replace(instance, notes=(*host.remarks, *doubts)), path=(*host.path, *host.remarks), doubts=doubts)


def lacks_plan(row: Row) -> str:
    """Why this row's object cannot be launched here, or an empty string."""
    if row.folder == "pa" and row.says("ps") and not row.says("quant_type"):
        return "pa_ps_fwd has a launch plan only as it is since ROCm/aiter#2053"
    if row.says("prefill") and row.says("ps"):
        return "mla_prefill_ps_fwd and its lists of work have no launch plan"
    if row["kvType"] == "byte":
        return "its cache of three buffers has no launch plan"
    return ""


class _Host:
    """One call on its way to an object."""

    def __init__(self, request: Request) -> None:
        self.problem = request.problem
        self.spec = request.spec
        self.release = release_of(self.spec)
        self.folder = _folder_for(self.problem)
        self.path = [f"AITER takes {_ENTRIES[self.folder]}"]
        self.doubts: list[str] = []
        self.remarks: list[str] = []
        root = request.sources and request.sources.aiter_root
        self.source: Path | None = source_folder(root) if root else None

    def choose(self) -> PagedObject:
        self._check_call()
        if self.folder == "mla_v4":
            return self._mla_v4()
        if self.folder == "pa":
            return self._either(self._pa, self._persistent_pa)
        if self.problem.paging and self.problem.paging.page_size > 1:
            self.remarks.append("Most of AITER's MLA objects ignore the page size, and read one key of each page.")
        return self._either(self._split_mla, self._persistent_mla)

    def _either(self, plain: Callable[[], PagedObject], persistent: Callable[[], PagedObject]) -> PagedObject:
        """The caller of AITER chooses. Unless the spec says which, it is the plain call if that has a kernel."""
        calls = [plain, persistent]
        if "persistent_decode" in self.spec.options or self.named:
            calls = [
                persistent if self.spec.flag("persistent_decode", bool(self.named and self.named.says("ps"))) else plain
            ]
        causes = []
        for call in calls:
            try:
                found = call()
            except NoKernel as error:
                causes.append(str(error))
                continue
            if self.named and found.name != self.named.file:
                raise NoKernel(f"it runs {found.name} for this call, and not {self.named.file}")
            return found
        raise NoKernel(causes[0])

    def _check_call(self) -> None:
        problem = self.problem
        if self.spec.arch not in ARCHS:
            raise NotModelled(f"AITER's paged assembly has launch plans for {' and '.join(ARCHS)} only")
        if self.named and (reason := lacks_plan(self.named)):
            raise NotModelled(f"{self.named.file} cannot be run: {reason}")
        features = [name for name in FEATURES if name != "sink_logits" or self.folder == "mla_v4"]
        if others := sorted(problem.features.difference(features)):
            raise NoKernel(f"it takes no {' or '.join(others)}")
        if (problem.hdim_q, problem.hdim_v) != _HDIMS[self.folder]:
            raise NoKernel("it needs head dims of {} and {}".format(*_HDIMS[self.folder]))
        if problem.max_seqlen_q == 0 or (self.folder == "pa" and problem.host_seqlen_q == 1 and 0 in problem.seqlens_q):
            raise NoKernel("it needs a query token for each sequence")
        if problem.mask == "top_left":
            raise NoKernel("its mask is bottom_right")
        if self.folder != "mla" and not math.isclose(problem.softmax_scale, problem.hdim_q**-0.5, rel_tol=1e-6):
            raise NoKernel(f"its softmax scale is always 1/sqrt({problem.hdim_q})")
        if self.folder != "pa" and problem.kv_heads != 1:
            raise NoKernel("it needs one KV head")

    @cached_property
    def own_rows(self) -> tuple[Row, ...] | None:
        """The table of the checkout."""
        return rows_in(self.source, self.spec.arch, self.folder) if self.source else None

    @cached_property
    def is_early(self) -> bool:
        """Whether MLA's host is the wheel's, which has no table."""
        if self.source and (self.source / "hsa" / self.spec.arch / "mla").is_dir():
            return rows_in(self.source, self.spec.arch, "mla") is None
        return self.release.in_wheel

    @cached_property
    def rows(self) -> tuple[Row, ...]:
        if self.own_rows is not None:
            return self.own_rows
        if self.source and not (self.source / "hsa" / self.spec.arch / self.folder).is_dir():
            raise NoKernel(f"the checkout has no hsa/{self.spec.arch}/{self.folder}")
        return usual_rows(self.spec.arch, self.folder, "wheel" if self.is_early else "latest")

    @cached_property
    def named(self) -> Row | None:
        """The row of the spec's `object`."""
        if "object" not in self.spec.options:
            return None
        file = self.spec.options["object"].removesuffix(".co") + ".co"
        others = (rows_in(self.source, self.spec.arch, each) or () for each in FOLDERS) if self.source else ()
        for row in (*self.rows, *(row for rows in others for row in rows if lacks_plan(row))):
            if row.file == file:
                return row
        near = difflib.get_close_matches(file, [row.file for row in self.rows], 1)
        raise NoKernel(f"its table has no {file}" + (f". Did you mean {near[0]}?" if near else ""))

    @property
    def types(self) -> dict[str, str]:
        """Of Q and of the cache. An fp8 problem can also be given to an object that takes a wider Q, or int8."""
        dtype = self.problem.dtype
        if self.named and dtype == "fp8" and self.named["kvType"] in ("fp8", "int8"):
            return {name: self.named[name] for name in ("qType", "kvType")}
        return {"qType": "bf16" if (self.folder, dtype) == ("pa", "fp8") else dtype, "kvType": dtype}

    def _pa(self) -> PagedObject:
        """With several query tokens it tries an object for just so many, and then one for any number."""
        problem = self.problem
        assert problem.paging
        tokens = problem.host_seqlen_q
        wanted = {**self.types, "blkSz": problem.paging.page_size, "ps": 0, "Msk": int(tokens > 1 and problem.causal)}
        if tokens > 1 and not problem.causal and not self.named:
            raise NoKernel("several query tokens always get the causal mask. object= can name an object without it")
        for mtp in (10 + tokens, 1) if tokens > 1 else (0,):
            for group in (problem.group, -(-problem.group // 8) * 8):
                rows = [row for row in self.rows if row.has({**wanted, "Mtp": mtp, "Gqa": group})]
                if self.named in rows or (rows and not self.named):
                    row = self._one_of(sorted(rows, key=lambda row: row["Hp"] != "1"))
                    return PagedObject(arch=self.spec.arch, row=row, release=self.release)
        call = f"{problem.dtype}, pages of {problem.paging.page_size}, {problem.group} heads for each KV head"
        fault = f"{self.named.file} does not take" if self.named else "no row of its table takes"
        raise NoKernel(f"{fault} {call} and a seqlen_q of {tokens}" + " with this mask" * (tokens > 1))

    def _persistent_pa(self) -> PagedObject:
        """It takes the smallest tile that holds a KV head's rows. Scales for each key come before those for a page."""
        problem = self.problem
        assert problem.paging
        tile = next((tile for tile in _PERSISTENT_TILES if tile >= problem.group * problem.host_seqlen_q), None)
        masked = int(problem.causal or problem.host_seqlen_q == 1)
        wanted = {**self.types, "blkSz": problem.paging.page_size, "ps": 1, "qTile": tile, "Msk": masked}
        rows = [row for row in self.rows if row.has(wanted) and not lacks_plan(row)]
        if not rows:
            raise NoKernel("a persistent call needs fp8, pages of 256 or 1024, the causal mask and at most 64 rows")
        if self._compute_units % problem.kv_heads:
            raise NoKernel(f"{problem.kv_heads} KV heads do not divide {self._compute_units} compute units")
        row = self.named if self.named in rows else min(rows, key=lambda row: row.has_page_scales)
        self.path = ["AITER takes pa_persistent_fwd"]
        return PagedObject(arch=self.spec.arch, row=row, release=self.release, heads=problem.heads)

    def _one_of(self, rows: list[Row]) -> Row:
        if self.named in rows:
            return self.named
        if len(rows) > 1:
            files = ", ".join(row.file for row in rows)
            self.remarks.append(f"AITER takes whichever its hash table lists first of {files}. object= picks one.")
        return rows[0]

    def _mla_v4(self) -> PagedObject:
        problem = self.problem
        assert problem.paging
        tokens = problem.host_seqlen_q
        if not self.rows:
            raise NoKernel(f"{self.release} has no such object for {self.spec.arch}")
        if tokens not in _V4_TOKENS.get(problem.heads, ()) or (tokens > 1 and problem.causal):
            raise NoKernel(
                "it takes 16, 32, 64 or 128 heads and one query token, or 16 heads and 2 or 4 without a mask"
            )
        if problem.dtype not in ("bf16", "fp8") or problem.paging.page_size != 1:
            raise NoKernel("it takes bf16 or fp8, in pages of 1")
        if problem.dtype == "bf16":
            self.remarks.append(
                "Q and the cache are rounded to fp8 but for their last 64 columns, as this kernel needs."
            )
        count = self._stated_splits or splits.by_occupancy(problem, self._compute_units)
        rows = min(problem.heads * tokens, 64)
        return PagedObject(
            arch=self.spec.arch,
            row=self.named or self.rows[0],
            release=self.release,
            launch=MlaLaunch(rows, problem.heads, int(count == 1), passes_o=False),
            merge=Merge(count, 32 if rows == 16 else 16, counts_pages=False, is_skipped=count == 1),
            heads=problem.heads,
        )

    def _split_mla(self) -> PagedObject:
        problem = self.problem
        if self.named.says("prefill") if self.named else problem.host_seqlen_q > MOST_DECODE_TOKENS:
            return self._prefill()
        count = self._stated_splits or splits.by_length(problem, self._compute_units, self.is_early)
        found = self._look_up(problem.heads, count, persistent=False)
        return replace(found, merge=splits.merge_of(problem, count, self.is_early, self._merge_counts_pages))

    def _prefill(self) -> PagedObject:
        problem = self.problem
        self.path = ["AITER takes mla_prefill_fwd"]
        wanted = {**self.types, "Gqa": problem.heads, "prefill": 1, "ps": 0}
        row = next((row for row in self.rows if row.has(wanted)), None)
        if row is None or not (problem.causal or problem.host_seqlen_q == 1):
            raise NoKernel("a prefill needs bf16, 16 or 128 heads, and the causal mask")
        if self._stated_splits > 1:
            raise NoKernel("a prefill does not split its keys")
        return PagedObject(
            arch=self.spec.arch,
            row=row,
            release=self.release,
            launch=MlaLaunch(128, problem.heads, 0, passes_o=False),
            merge=Merge(1, 1, counts_pages=False, is_skipped=True),
            heads=problem.heads,
        )

    def _persistent_mla(self) -> PagedObject:
        heads = self.problem.heads
        try:
            found = self._look_up(heads, 1, persistent=True)
        except NoKernel:
            if heads % _FOLDED_HEADS or heads == _FOLDED_HEADS:
                raise
            found = self._look_up(_FOLDED_HEADS, 1, persistent=True)
            if set(self.problem.seqlens_q) != {1}:
                raise NoKernel(
                    f"no object takes {heads} heads, and only one query token can be folded into {_FOLDED_HEADS} "
                    "without a copy, which has no launch plan"
                ) from None
            self.path.append(f"each {_FOLDED_HEADS} heads become a sequence of their own")
        return replace(found, most_splits=self._stated_splits)

    def _look_up(self, heads: int, count: int, persistent: bool) -> PagedObject:
        problem = self.problem
        assert problem.paging
        call = MlaCall(
            arch_id=self.spec.arch,
            q_type=self.types["qType"],
            kv_type=self.types["kvType"],
            gqa_ratio=heads,
            max_seqlen_q=problem.host_seqlen_q,
            page_size=problem.paging.page_size,
            kv_split=count,
            persistent=persistent,
            causal=problem.causal or problem.host_seqlen_q == 1,
            lse=bool(self.named and self.named.says("lse")),
            g_kv_indptr=bool(self.named and self.named.says("cprr")),
        )
        row, launch = self._by_host_code(call) or self._by_usual_rows(call)
        if row is None or row.says("ps") != persistent:
            mask = "" if call.causal else " without a mask"
            where = "" if self.source else ". A checkout, given with --aiter-root, may have more"
            raise NoKernel(
                f"no object takes {problem.dtype}, {heads} heads and a seqlen_q of {call.max_seqlen_q}{mask}{where}"
            )
        return PagedObject(arch=self.spec.arch, row=row, release=self.release, launch=launch, heads=heads)

    def _by_host_code(self, call: MlaCall) -> tuple[Row | None, MlaLaunch] | None:
        """None if there is no checkout's host to follow."""
        if self.source is None or self.own_rows is None:
            return None
        try:
            if not (self.source / MLA_HOST).is_file():
                raise Unreadable("it is not there")
            cells, launch = follow(self.source / MLA_HOST, call)
        except Refused as error:
            raise NoKernel(str(error)) from None
        except Unreadable as error:
            self.doubts.append(f"{MLA_HOST} cannot be followed: {error}. The latest release's rules stand in.")
            return None
        rows = [row for row in self.own_rows if row.has(cells)]
        return self._one_of(rows) if rows else None, launch

    def _by_usual_rows(self, call: MlaCall) -> tuple[Row | None, MlaLaunch]:
        wanted = {**self.types, "Gqa": call.gqa_ratio, "ps": int(call.persistent), "prefill": 0}
        rows = usual_rows(self.spec.arch, "mla", "wheel" if self.is_early else "latest")
        fitting = [row for row in rows if row.has(wanted) and call.max_seqlen_q <= int(row["tokens"] or 2**31)]
        if not fitting or not call.causal or call.lse or call.g_kv_indptr:
            return None, MlaLaunch(0, 0, 0, passes_o=False)
        row = fitting[0]
        mqa = call.gqa_ratio * (call.max_seqlen_q if row["mqa"] == "rows" else 1)
        passes_o = call.persistent or self.is_early
        out_16_nosplit = call.kv_split if passes_o else int(call.kv_split == 1)
        return row, MlaLaunch(int(row["sub_Q"]), mqa, out_16_nosplit, passes_o)

    @property
    def _merge_counts_pages(self) -> bool:
        for root in (self.source, self.source.parent) if self.source else ():
            if (root / "aiter/mla.py").is_file():
                return "kv_last_page_lens + cur_batch" not in bare_code(root / "aiter/mla.py")
        return self.is_early

    @property
    def _stated_splits(self) -> int:
        return self.spec.integer("num_splits", 0, least=0, most=1024)

    @property
    def _compute_units(self) -> int:
        return self.spec.integer("compute_units", gpu_named(self.spec.arch).compute_units)


def _folder_for(problem: Problem) -> Folder:
    assert problem.paging
    if not problem.paging.v_in_k:
        return "pa"
    return "mla_v4" if problem.hdim_q == problem.hdim_v else "mla"
