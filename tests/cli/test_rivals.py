"""The rivals cannot be timed here, but what they compute can be held to the built-ins."""

from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import cutlass_fuse as cf
from cutlass_fuse.cli import rival_forms, rivals
from cutlass_fuse.cli.epilogues import BUILTINS
from cutlass_fuse.cli.workloads import make_workload
from cutlass_fuse.runtime.torch_adapter import from_numpy
from cutlass_fuse.tuning.data import random_patterns
from cutlass_fuse.tuning.tuner import Tuner
from support.fake_graphs import fake_graphs
from support.racing import racing_gpu


def leaves(result):
    return list(result) if isinstance(result, tuple) else [result]


def skip_without_row_scales(name):
    if name == "fp8_residual" and torch.__version__ < "2.13":
        pytest.skip("this torch has no scales for rows on a CPU")


def small(name, dtype=cf.DType.f32, batch=1):
    workload = make_workload(name, [], {}).resized({"b": batch, "m": 24, "n": 768, "k": 32})
    workload = replace(workload, dtype=dtype)
    problem = workload.problem()
    patterns = {id(problem.inputs[slot]): each for slot, each in random_patterns(problem).items()}
    return workload, [
        from_numpy(np.resize(patterns[id(each)], each.shape)) if id(each) in patterns else each
        for each in workload.arguments
    ]


@pytest.mark.parametrize("option", ["eager", "compile"])
@pytest.mark.parametrize("name", BUILTINS)
def test_rivals_compute_what_the_built_in_does(monkeypatch, name, option):
    def compile_with_dynamo_alone(graph, mode, dynamic, real=torch.compile):
        assert mode in torch._inductor.list_mode_options()
        return real(graph, backend="eager", fullgraph=True, dynamic=dynamic)

    skip_without_row_scales(name)
    monkeypatch.setattr(torch, "compile", compile_with_dynamo_alone)
    workload, arguments = small(name)
    (call,) = rival_forms.calls(option, workload, [arguments])
    # On a CPU, cuBLASLt's tanh GELU is stood in for by the erf form.
    tolerance = 1e-3 if name == "bias_gelu_tanh" else 1e-4
    expected = cf.fuse(workload.function)(*arguments)
    torch.testing.assert_close(leaves(call()), leaves(expected), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", BUILTINS)
def test_a_batch_is_its_items_one_by_one(name):
    workload, arguments = small(name, batch=2)
    batched = [getattr(operand, "extents", " ")[0] == "b" for operand in workload.operands.values()]
    function = cf.fuse(workload.function)
    items = [
        leaves(function(*(a[i] if b else a for a, b in zip(arguments, batched, strict=True))))
        for i in range(2)
    ]
    expected = [torch.stack(pair) for pair in zip(*items, strict=True)]
    expected = [each.mean() for each in expected] if name == "cross_entropy" else expected
    torch.testing.assert_close(leaves(function(*arguments)), expected)


@pytest.mark.parametrize("name", ["swiglu", "dgelu_bias_gradient", "fp8_residual"])
def test_cublas_gets_the_whole_product(name):
    workload, _ = small(name, cf.DType.bf16)
    (product,) = rival_forms.bare_products(workload.problem(), "cpu")()
    assert (product.shape, product.dtype) == ((24, 768), torch.bfloat16)


@pytest.fixture
def enter(tmp_path):
    """Gives a function that makes a contestant of an eager form, its tuner, and torch's state."""
    workload = make_workload("x @ w.T * scale", ["x=520x256", "scale=0.5", "w=136x256"], {})
    with racing_gpu(tmp_path) as gpu, fake_graphs(gpu.cuda) as state, ExitStack() as stack:
        tuner = Tuner(stack, workload.problem(), cf.runtime.current_device())

        def contestant(form):
            with mock.patch.dict(rival_forms._TORCH, {workload.function: form}):
                return rivals.contestant("eager", workload, tuner, stack)

        yield contestant, tuner, state
        gpu.cuda.refusals[:] = [each for each in gpu.cuda.refusals if "aptur" not in each]


@pytest.mark.emulated
def test_a_rival_is_captured_on_the_tuners_own_buffers_in_turn(enter):
    def watch(x, scale, w):
        seen.append([x.data_ptr(), w.data_ptr(), scale])
        assert (x.shape, w.dtype) == ((520, 256), torch.bfloat16) and 0.2 < x.std() < 0.3

    seen = []
    contestant, tuner, state = enter
    entered = contestant(watch)
    entered.replay()
    assert tuner.scratch.sets > 1 and state.replays == [tuner.stream]
    turns = [tuner.scratch.values(turn)[:3] for turn in range(entered.calls)]
    assert seen[-entered.calls :] == turns


@pytest.mark.emulated
def test_a_rival_that_cannot_be_captured_does_not_spoil_the_next(enter):
    def reads_its_result(x, scale, w):
        try:
            tuner.device.synchronize(state.current)
        except cf.DriverError as error:
            raise RuntimeError("operation not permitted when stream is capturing") from error

    contestant, tuner, state = enter
    with pytest.raises(rivals.Unavailable, match="cannot be captured"):
        contestant(reads_its_result)
    contestant(lambda x, scale, w: x @ w.T).replay()
    assert not state.poisoned and state.replays
