"""From the options that name workloads to the workloads."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cutlass_fuse.cli.operands import check_extent
from cutlass_fuse.cli.workloads import (
    Workload,
    check_count,
    from_command_line,
    load_functions,
    load_shapes,
    load_suite,
)
from cutlass_fuse.dtypes import as_dtype
from cutlass_fuse.errors import FusionError


def parse_sizes(option: str, text: str | None) -> list[int | None]:
    """`16,64`, or `start:end:step` with the end included, or a list of both. Absent: `[None]`."""
    if text is None:
        return [None]
    ranges = []
    for part in text.split(","):
        # No leading zeros: 16,000 is far likelier to mean 16000 than 16 and 0.
        if not re.fullmatch(r"(0|-?[1-9][0-9]{0,29})(:[0-9]{1,30}){0,2}", part.strip()):
            raise FusionError(
                f"cannot read --{option} {text:.60}", "write 4096, 16,64,256 or start:end:step"
            )
        start, *rest = (check_extent(f"--{option}", int(number)) for number in part.split(":"))
        end, step = (*rest, 1)[:2] if rest else (start, 1)
        if end < start:
            raise FusionError(f"--{option} {part} ends before it starts")
        ranges.append(range(start, end + 1, step))
    check_count(sum(map(len, ranges)))
    return list(dict.fromkeys(itertools.chain(*ranges)))


@dataclass(frozen=True)
class Selection:
    """The options that `profile`, `precompile` and `emit` share, as they were typed."""

    target: str | None
    operands: Sequence[str]
    m: str | None
    n: str | None
    k: str | None
    batch_count: str | None
    split_k_slices: str | None
    dtype: str | None
    shapes: Path | None
    suites: Sequence[str]

    @property
    def files(self) -> list[Path | str | None]:
        """Those that it may read."""
        return [
            self.shapes,
            *self.suites,
            self.target and self.target.rpartition(":")[0],
            self.target,
        ]

    def workloads(self) -> list[Workload]:
        """In order, and without repeats."""
        options = ("batch_count", "m", "n", "k", "split_k_slices")
        sweeps = [parse_sizes(option, getattr(self, option)) for option in options]
        if (self.shapes or self.suites) and (self.m or self.n or self.k):
            raise FusionError("--m, --n and --k cannot be combined with --shapes or --suite")
        check_count(combinations := math.prod(map(len, sweeps)))
        bases = self._bases()
        check_count(len(bases) * combinations)
        found: dict[str, Workload] = {}
        for base, (*sizes, split_k) in itertools.product(bases, itertools.product(*sweeps)):
            workload = base.resized(dict(zip("bmnk", sizes, strict=True)))
            workload = replace(workload, split_k=split_k or base.split_k)
            if base.title is not None:
                words = [f" batch={sizes[0]}"] if sizes[0] else []
                words += [f" split_k={split_k}"] if split_k else []
                workload = replace(workload, title=base.title + "".join(words))
            first = found.setdefault(workload.name, workload)
            if (first.epilogue, first.signature) != (workload.epilogue, workload.signature):
                raise FusionError(f"two different workloads are named {workload.name!r}")
        return list(found.values())

    def _bases(self) -> list[Workload]:
        dtype = as_dtype(self.dtype or "bf16")
        if self.suites:
            if self.operands or self.shapes or not (self.target or ".py").endswith(".py"):
                raise FusionError(
                    "a suite names its own epilogues and shapes",
                    "beside --suite, give only the Python file whose functions it names",
                )
            functions = load_functions(Path(self.target)) if self.target else {}
            return [each for suite in self.suites for each in load_suite(suite, functions, dtype)]
        if self.target is None:
            raise FusionError(
                "nothing to work on",
                "name a built-in, an expression, file.py:function or a --suite",
            )
        workload = replace(from_command_line(self.target, self.operands), dtype=dtype)
        return load_shapes(workload, self.shapes) if self.shapes else [workload]
