"""Turns a Python function, as a torch user writes it, into a `Fusion`."""

from cutlass_fuse.frontend.binding import Argument, Captured, Computed, Seed, Source
from cutlass_fuse.frontend.calls import inline
from cutlass_fuse.frontend.expression import parse_expression
from cutlass_fuse.frontend.program import Trace, trace
from cutlass_fuse.frontend.tracer import MAX_OPS, TraceOptions, is_tracing

__all__ = [
    "MAX_OPS",
    "Argument",
    "Captured",
    "Computed",
    "Seed",
    "Source",
    "Trace",
    "TraceOptions",
    "inline",
    "is_tracing",
    "parse_expression",
    "trace",
]
