"""The stand-in driver, through `cuda.bindings`: what it runs, and what it must refuse."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver

from cutlass_fuse.compiler import build_kernel
from cutlass_fuse.emulator import MemoryAccessError
from support.stand_in import StandIn

SOURCE = 'extern "C" __global__ void add(int* total, int amount) { *total += amount; }'
GLOBAL_MODE = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


def ok(outcome):
    assert outcome[0] == driver.CUresult.CUDA_SUCCESS
    return outcome[-1]


def error(outcome):
    return outcome[0].name.removeprefix("CUDA_ERROR_")


def use(ordinal):
    ok(driver.cuCtxSetCurrent(ok(driver.cuDevicePrimaryCtxRetain(ordinal))))


def load():
    binary = build_kernel(SOURCE, "sm_90a")
    return ok(driver.cuModuleGetFunction(ok(driver.cuModuleLoadData(binary.cubin)), b"add"))


def launch(function, address, amount, stream=0, shared_bytes=0):
    config = driver.CUlaunchConfig()
    config.gridDimX = config.gridDimY = config.gridDimZ = 1
    config.blockDimX = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    parameters = (address, amount), (ctypes.c_void_p, ctypes.c_int)
    return driver.cuLaunchKernelEx(config, function, parameters, 0)


@pytest.fixture
def cuda():
    with StandIn(["sm_90a", "sm_80"]) as cuda:
        assert error(driver.cuDeviceGetCount()) == "NOT_INITIALIZED"
        ok(driver.cuInit(0))
        use(0)
        yield cuda


def test_a_launch_runs_and_takes_time(cuda):
    total, (start, end) = np.ones(1, "i4"), [ok(driver.cuEventCreate(0)) for _ in range(2)]
    cuda.duration = lambda run: 0.25
    ok(driver.cuEventRecord(start, 0))
    ok(launch(load(), cuda.adopt(total), 4))
    assert error(driver.cuEventElapsedTime(start, end)) == "INVALID_HANDLE"
    ok(driver.cuEventRecord(end, 0))
    assert (total[0], ok(driver.cuEventElapsedTime(start, end))) == (5, 250)
    assert cuda.names().count("cuLaunchKernelEx") == 1


def test_large_shared_memory_needs_opting_in(cuda):
    function, address = load(), cuda.adopt(np.zeros(1, "i4"))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    assert error(launch(function, address, 1, shared_bytes=50_000)) == "INVALID_VALUE"
    assert error(driver.cuFuncSetAttribute(function, limit, 232_449)) == "INVALID_VALUE"
    ok(driver.cuFuncSetAttribute(function, limit, 50_000))
    ok(launch(function, address, 1, shared_bytes=50_000))


def test_contexts_belong_to_threads_and_functions_to_contexts(cuda):
    function, address = load(), cuda.adopt(np.zeros(1, "i4"))
    with ThreadPoolExecutor(1) as pool:
        assert error(pool.submit(launch, function, address, 1).result()) == "INVALID_CONTEXT"
    use(1)
    assert error(launch(function, address, 1)) == "INVALID_HANDLE"
    binary = build_kernel(SOURCE, "sm_90a")
    assert error(driver.cuModuleLoadData(binary.cubin)) == "NO_BINARY_FOR_GPU"
    assert error(driver.cuModuleLoadData(binary.ptx.encode())) == "UNSUPPORTED_PTX_VERSION"


def test_a_graph_replays_what_was_captured(cuda):
    total, function, stream = np.ones(1, "i4"), load(), ok(driver.cuStreamCreate(0))
    ok(driver.cuStreamBeginCapture(stream, GLOBAL_MODE))
    ok(launch(function, cuda.adopt(total), 3, stream))
    graph = ok(driver.cuGraphInstantiate(ok(driver.cuStreamEndCapture(stream)), 0))
    assert total[0] == 1
    ok(driver.cuGraphLaunch(graph, stream))
    ok(driver.cuGraphLaunch(graph, stream))
    assert total[0] == 7


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda stream: driver.cuMemAlloc(4), "STREAM_CAPTURE_UNSUPPORTED"),
        (driver.cuStreamSynchronize, "STREAM_CAPTURE_UNSUPPORTED"),
        (lambda stream: driver.cuMemsetD8Async(0, 0, 0, 0), "STREAM_CAPTURE_IMPLICIT"),
    ],
)
def test_an_illegal_call_spoils_the_capture(cuda, call, expected):
    stream = ok(driver.cuStreamCreate(0))
    ok(driver.cuStreamBeginCapture(stream, GLOBAL_MODE))
    assert error(call(stream)) == expected
    assert error(driver.cuStreamEndCapture(stream)) == "STREAM_CAPTURE_INVALIDATED"


def test_a_kernel_that_uses_freed_memory_fails_the_test(cuda):
    with pytest.raises(MemoryAccessError), StandIn():
        ok(driver.cuInit(0))
        use(0)
        address = int(ok(driver.cuMemAlloc(4)))
        ok(driver.cuMemFree(address))
        ok(launch(load(), address, 1))
        assert error(driver.cuStreamSynchronize(0)) == "ILLEGAL_ADDRESS"
        assert error(driver.cuMemAlloc(4)) == "ILLEGAL_ADDRESS"
