"""The same work in PyTorch, cuBLAS and QuACK, as graphs for the tuner's timing loop."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib import metadata
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from cutlass_fuse.cli.operands import Argument
from cutlass_fuse.cli.records import CUBLAS
from cutlass_fuse.cli.workloads import Workload
from cutlass_fuse.runtime.device import DeviceFault, DriverError
from cutlass_fuse.specs import TensorSpec
from cutlass_fuse.tuning.race import Contestant
from cutlass_fuse.tuning.tuner import Tuner

NAMES = {"eager": "torch eager", "compile": "torch.compile", "cublas": CUBLAS, "quack": "QuACK"}


class Unavailable(Exception):
    """Why a rival takes no part."""


def versions(options: Sequence[str]) -> dict[str, str]:
    names = ("torch", "quack-kernels") if options else ()
    return {name: each.version for name in names for each in metadata.distributions(name=name)}


def _torch_cuda(tuner: Tuner) -> tuple[Any, str]:
    """`torch.cuda`, and its name for the tuner's GPU."""
    import torch

    return torch.cuda, f"cuda:{tuner.device.ordinal}"


def _bytes(address: int, nbytes: int, device: str) -> Any:
    """Scratch memory as a torch tensor, so that all contestants read the same buffers."""
    import torch

    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def _argument_sets(workload: Workload, tuner: Tuner, device: str) -> list[list[Any]]:
    """The function's arguments in each set of scratch buffers."""
    import torch

    scratch = tuner.scratch
    slots = {id(spec): slot for slot, spec in enumerate(scratch.problem.inputs)}

    def make(argument: Argument, turn: int) -> Any:
        if not isinstance(argument, TensorSpec):
            return argument
        dtype = getattr(torch, argument.dtype.long_name)
        if id(argument) not in slots:  # At most its shape and dtype are read.
            return torch.empty((), dtype=dtype, device=device).expand(argument.shape)
        raw = _bytes(scratch.values(turn)[slots[id(argument)]], argument.nbytes, device)
        return raw.view(dtype).view(argument.shape)

    return [[make(each, turn) for each in workload.arguments] for turn in range(scratch.sets)]


def _capture(call: Callable[[int], object], tuner: Tuner, cuda: Any, stream: Any) -> Any:
    def attempt() -> None:
        with suppress(RuntimeError):  # torch draws random numbers in its own captures only.
            call(0)

    for turn in range(2):  # Compiling, autotuning and cuBLAS's set-up cannot be captured.
        call(turn)
    tuner.device.synchronize(stream.cuda_stream)
    # A capture of torch's that fails leaves its allocator and its generator unusable. One of ours
    # shows, with no such harm, whether this can be captured.
    try:
        with tuner.device.capture(stream.cuda_stream, attempt):
            pass
    except DriverError as error:
        raise Unavailable("it cannot be captured in a CUDA graph") from error
    graph = cuda.CUDAGraph()
    with cuda.graph(graph, stream=stream):
        # Results that stay alive for a turn through the buffers rotate past L2, as ours do.
        deque(map(call, range(tuner.calls)), maxlen=tuner.scratch.sets - 1)
    return graph


def contestant(option: str, workload: Workload, tuner: Tuner, stack: ExitStack) -> Contestant:
    for module in ("torch", "quack") if option == "quack" else ("torch",):
        if find_spec(module) is None:
            raise Unavailable(f"{module} is not installed")
    import torch

    from cutlass_fuse.cli import rival_forms

    cuda, device = _torch_cuda(tuner)
    if not cuda.is_available():
        raise Unavailable("this torch has no CUDA")
    cuda.set_device(device)
    # torch ties memory to the stream that allocated it, so the tuner's brief one only replays.
    stream, side = cuda.ExternalStream(tuner.stream, device), cuda.Stream(device)
    try:
        with cuda.stream(side), torch.no_grad():
            if option == "cublas":
                calls = [
                    rival_forms.bare_products(tuner.scratch.problem, device)
                    for _ in range(tuner.scratch.sets)
                ]
            else:
                calls = rival_forms.calls(option, workload, _argument_sets(workload, tuner, device))
            graph = _capture(lambda turn: calls[turn % len(calls)](), tuner, cuda, side)
    except Exception as error:  # Whatever another library raises only takes it out of the race.
        tuner.device.synchronize(side.cuda_stream)  # It may have been a fault.
        reason = str(error).strip().partition("\n")[0][:200]
        raise Unavailable(reason or type(error).__name__) from error

    def replay() -> None:
        with cuda.stream(stream):
            graph.replay()

    def release() -> None:
        """A graph does not keep the tensors that it reads alive, so this holds them until now."""
        with suppress(DeviceFault):
            tuner.device.synchronize(tuner.stream)
            graph.reset()
            calls.clear()
            cuda.empty_cache()

    stack.callback(release)
    return Contestant(replay, tuner.calls)
