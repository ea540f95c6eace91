"""Runs a small program fused and as plain Python, before and after its outside state changes."""

import linecache
import sys
import textwrap
import types
from unittest import mock

import numpy as np

import cutlass_fuse as cf

PRELUDE = """
import abc, array, bisect, collections, contextlib, contextvars, copy, dataclasses, datetime, enum
import fractions, functools, heapq, itertools, json, logging, math, operator, os, pathlib, queue
import random, re, statistics, sys, threading, time, types, typing, warnings, weakref
import ast, importlib.util, zlib
import numpy as np, cutlass_fuse as cf
"""
TORCH = "import torch, torch.nn.functional as F\nfrom torch import nn\n"


def load(text, has_source):
    """A module that has run `text`. Without source, it is as if typed at a prompt."""
    module = sys.modules["probe"] = types.ModuleType("probe")
    filename = f"<probe {hash(text)}>" if has_source else "<stdin>"
    if has_source:
        linecache.cache[filename] = len(text), None, text.splitlines(True), filename
    exec(compile(text, filename, "exec", dont_inherit=True), vars(module))
    return module


def probe(setup, body, change="", *, has_source=True, torch=False):
    """Gives "followed" or "refused", if the fused `f(x)` is never wrong nor traced in vain.

    `body` is an expression to multiply `x` by, or statements with a `return`. The fused and the
    plain function each get a module of their own, so that one's effects cannot hide the other's.
    """
    body = body if "return" in body else f"return x * ({body})"
    x = f"x = {'torch' if torch else 'np'}.asarray([[1.0, -2.0, 3.0], [0.5, 4.0, -6.0]])"
    function = f"def f(x):\n{textwrap.indent(body, '    ')}"
    text = "\n".join([PRELUDE + TORCH * torch, x, setup, function, ""])

    def run(wrap):
        with mock.patch.dict("os.environ"):
            module = load(text, has_source)
            call, results = wrap(module.f), []
            try:
                for step in ("", "", change, ""):
                    exec(step, vars(module))
                    results.append(np.array(call(module.x).tolist()))
                if call is not module.f:
                    assert call.fusion(module.x) is call.fusion(module.x), "traced on each call"
            except cf.FusionError as error:
                assert error.location.filename in (module.f.__code__.co_filename, "<string>")
                results.append(error)
            finally:
                vars(module).get("undo", lambda: None)()
                del sys.modules["probe"]
        return results

    expected, got = run(lambda function: function), run(cf.fuse)
    assert not change or not np.array_equal(expected[0], expected[-1]), "the change does nothing"
    for wanted, result in zip(expected, got, strict=False):
        if isinstance(result, cf.FusionError):
            return f"refused: {result}"
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-6, err_msg="stale or wrong")
        assert result.shape == wanted.shape
    return "followed"
