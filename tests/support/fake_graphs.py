"""As much of `torch.cuda` as the rivals use, on the stand-in driver. Their ops run on the CPU."""

import ctypes
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from cutlass_fuse.cli import rivals
from cutlass_fuse.runtime import DriverError, driver

REPLAY_SECONDS = 1e-4
GLOBAL_MODE = driver.cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


def _from_interface(holder, device):
    interface = holder.__cuda_array_interface__
    memory = (ctypes.c_ubyte * interface["shape"][0]).from_address(interface["data"][0])
    return torch.frombuffer(memory, dtype=torch.uint8)


@contextmanager
def fake_graphs(cuda):
    """Gives the stand-in's state: the `current` stream, and the stream of each of the `replays`.

    As in torch 2.11, a capture that fails leaves the allocator unusable.
    """
    state = SimpleNamespace(current=0, replays=[], poisoned=False)

    @contextmanager
    def on_stream(stream):
        before, state.current = state.current, stream.cuda_stream
        try:
            yield
        finally:
            state.current = before

    @contextmanager
    def graph(graph, stream):
        empty_cache()
        driver._call(driver.cuda.cuStreamBeginCapture, stream.cuda_stream, GLOBAL_MODE)
        try:
            yield
        finally:
            try:
                driver._call(driver.cuda.cuStreamEndCapture, stream.cuda_stream)
            except DriverError:
                state.poisoned = True
                raise

    def empty_cache():
        assert not state.poisoned, "captures_underway.empty() INTERNAL ASSERT FAILED"

    def replay():
        state.replays.append(state.current)
        cuda.seconds += REPLAY_SECONDS

    def as_tensor(data, *args, real=torch.as_tensor, **kwargs):
        convert = _from_interface if hasattr(data, "__cuda_array_interface__") else real
        return convert(data, *args, **kwargs)

    def new_stream(device):
        return SimpleNamespace(cuda_stream=stack.enter_context(driver.gpu(0).stream()))

    module = SimpleNamespace(
        CUDAGraph=lambda: SimpleNamespace(replay=replay, reset=lambda: None),
        ExternalStream=lambda handle, device: SimpleNamespace(cuda_stream=handle),
        Stream=new_stream,
        empty_cache=empty_cache,
        graph=graph,
        is_available=lambda: True,
        set_device=lambda device: driver.gpu(0).enter(),
        stream=on_stream,
    )
    with (
        ExitStack() as stack,
        mock.patch.object(rivals, "_torch_cuda", lambda tuner: (module, "cpu")),
        mock.patch.object(torch, "as_tensor", as_tensor),
    ):
        yield state
