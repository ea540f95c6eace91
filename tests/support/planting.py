"""Plants a defect in the compiled kernels of one tile config, to see that it is found and named."""

from contextlib import contextmanager
from unittest import mock

from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.planner import GemmKernel

# Each runs at the start of `visitor_store`.
DEFECTS = {
    "fault": "*reinterpret_cast<int volatile*>(16) = 0;",
    "hang": 'asm volatile("bar.sync 15, 1024;");',
    "wrong-tile": "if (tile.number == 1) for (auto& x : acc) const_cast<Planted&>(x) = -x;",
}


@contextmanager
def planted(configs):
    """`configs` has a config, or its short form, for each of some `DEFECTS`."""
    configs = {name: TileConfig.parse(str(each)) for name, each in configs.items()}
    sound = GemmKernel.visitor.fget

    def visitor(kernel):
        found = sound(kernel)
        lines = [DEFECTS[name] for name, each in configs.items() if each == kernel.config]
        if not lines:
            return found
        head, store, tail = found.source.partition(" visitor_store(")
        start = "{\n  using Planted = decltype(+acc[0]);\n  " + "\n  ".join(lines) + "\n"
        return found._replace(source=head + store + tail.replace("{\n", start, 1))

    with mock.patch.object(GemmKernel, "visitor", property(visitor)):
        yield
