"""Learns of the GPU through another process, for plans that are made before CUDA is in use.

Once a process has called `cuInit`, those that it forks cannot use CUDA, and a context takes
hundreds of megabytes. The other process measures the GPU just as a call here would, so the plans
are the same.
"""

import functools
import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass

from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.runtime import driver
from cutlass_fuse.runtime.device import DeviceInfo, DriverError


@dataclass
class _Surveyed:
    name: str
    target: Target


def first_gpu() -> DeviceInfo | None:
    """GPU 0, or None if none can be used."""
    # These choose which GPU is the first, and programs set them as they start.
    settings = frozenset(item for item in os.environ.items() if item[0].startswith("CUDA_"))
    answer = json.loads(_ask(settings))
    if answer is None:
        return None
    if "refusal" in answer:
        raise FusionError(*answer["refusal"])
    target = answer["target"]
    target["max_clusters"] = tuple(map(tuple, target["max_clusters"]))
    return _Surveyed(answer["name"], Target(**target))


@functools.cache
def _ask(_settings: frozenset[tuple[str, str]]) -> str:
    child = subprocess.run(
        [sys.executable, "-P", "-c", f"from {__name__} import _answer; _answer()"],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if child.returncode:
        raise DriverError(
            f"measuring the GPU ended with status {child.returncode}:\n{child.stderr}"
        )
    return child.stdout.splitlines()[-1]


def _answer() -> None:
    try:
        gpu = None if driver.unavailable_reason() else driver.gpu(0)
    except FusionError as error:
        print(json.dumps({"refusal": [error.message, error.hint]}))
    else:
        print(json.dumps(gpu and {"name": gpu.name, "target": asdict(gpu.target)}))
