"""Under torchrun, each rank profiles a share of the workloads, and rank 0 gets them all."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from cutlass_fuse.cli.records import Run, merge_runs

T = TypeVar("T")

_PATIENCE = timedelta(hours=24)  # One rank's share can take much longer than another's.


@dataclass(frozen=True)
class Rank:
    number: int = 0
    count: int = 1
    gpu: int = 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.number :: self.count]

    def gather(self, run: Run, names: Sequence[str]) -> Run | None:
        """Everyone's results, in the order of `names`, for rank 0; None for the others."""
        if self.count == 1:
            return run
        from torch import distributed

        runs: list[Any] = [None] * self.count
        distributed.gather_object(run, runs if self.number == 0 else None)
        if self.number:
            return None
        merged = merge_runs(runs)
        places = {name: place for place, name in enumerate(names)}
        merged.results.sort(key=lambda result: places[result.name])
        return merged


@contextmanager
def this_rank() -> Iterator[Rank]:
    # Schedulers set RANK for jobs of all kinds; only torchrun sets this.
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield Rank()
        return
    from torch import distributed

    distributed.init_process_group("gloo", timeout=_PATIENCE)
    try:
        local = int(os.environ["LOCAL_RANK"])
        yield Rank(distributed.get_rank(), distributed.get_world_size(), local)
    finally:
        distributed.destroy_process_group()
