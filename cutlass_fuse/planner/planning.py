"""From fusions to a plan."""

from collections.abc import Sequence

from cutlass_fuse.emitters.sweep import emit_sweep
from cutlass_fuse.emitters.visitor import Visitor, emit_visitor
from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.problem import GemmUniversalMode
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.ir.nodes import Fusion
from cutlass_fuse.ir.program import Sweep
from cutlass_fuse.planner.kernels import GemmKernel, Kernel, SweepKernel
from cutlass_fuse.planner.notes import Notes
from cutlass_fuse.planner.options import Options
from cutlass_fuse.planner.plan import Plan
from cutlass_fuse.planner.schedule import ArrayContext, GemmStep, Scheduler, Step
from cutlass_fuse.planner.single_rows import with_rows_like
from cutlass_fuse.specs import TensorSpec

Item = tuple[Fusion, Sequence[TensorSpec | None], Sequence[TensorSpec] | None]

_DEFAULT_OPTIONS = Options()


def plan_fusion(
    fusion: Fusion,
    inputs: Sequence[TensorSpec | None],
    target: Target,
    options: Options = _DEFAULT_OPTIONS,
    outputs: Sequence[TensorSpec] | None = None,
) -> Plan:
    """`inputs` has None for a Python number. Outputs are contiguous unless `outputs` says how."""
    if options.mode is GemmUniversalMode.Array:
        return plan_array([(fusion, inputs, outputs)], target, options)
    notes = Notes()
    outputs = outputs or _contiguous(fusion)
    steps = Scheduler(target, options, notes).schedule(fusion, inputs, outputs)
    kernels = [_kernel(step, target, options) for step in steps]
    return Plan([fusion], kernels, outputs, target, notes)


def plan_array(items: Sequence[Item], target: Target, options: Options = _DEFAULT_OPTIONS) -> Plan:
    """One plan for many items, whose products share launches. Slots count through all items."""
    if options.mode not in (None, GemmUniversalMode.Array):
        raise FusionError(
            f"lists of tensors run in mode Array, not {options.mode.name}", hint="leave mode out"
        )
    notes = Notes()
    scheduler = Scheduler(target, options, notes, ArrayContext(len(items), {}))
    jobs = []
    all_outputs: list[TensorSpec] = []
    first_input = 0
    for fusion, inputs, outputs in items:
        outputs = outputs or _contiguous(fusion)
        jobs.append((fusion, inputs, outputs, (first_input, len(all_outputs))))
        first_input += len(inputs)
        all_outputs += outputs
    # Each item's steps keep their order: products by number, and passes between them.
    stages: dict[tuple[int, bool, int], list[Step]] = {}
    for job in sorted(jobs, key=lambda job: -sum(spec.nbytes for spec in job[1] if spec)):
        products = passes = 0
        for step in scheduler.schedule(*job):
            is_product = isinstance(step, GemmStep)
            stages.setdefault((products, is_product, 0 if is_product else passes), []).append(step)
            products, passes = (products + 1, 0) if is_product else (products, passes + 1)
    kernels = [k for key in sorted(stages) for k in _shared_kernels(stages[key], target, options)]
    return Plan([item[0] for item in items], kernels, all_outputs, target, notes)


def _contiguous(fusion: Fusion) -> list[TensorSpec]:
    return [TensorSpec(value.shape, value.dtype) for value in fusion.outputs]


def _kernel(step: Step, target: Target, options: Options) -> Kernel:
    if isinstance(step, GemmStep):
        return GemmKernel([step], target, options)
    return SweepKernel([step], target)


def _shared_kernels(steps: Sequence[Step], target: Target, options: Options) -> list[Kernel]:
    """Independent steps of several items. Those that run the same code share a launch."""
    kernels: list[Kernel] = []
    sweeps: dict[str, list[Sweep]] = {}
    gemms: dict[object, list[tuple[GemmStep, Visitor]]] = {}
    products = [step for step in steps if isinstance(step, GemmStep)]
    model = max(products, key=lambda step: step.product.size.m, default=None)
    for step in steps:
        if isinstance(step, Sweep):
            sweeps.setdefault(emit_sweep(step, target).source, []).append(step)
        elif step.template.array:
            epilogue = step.epilogue
            if model is not None and step.product.size.m == 1:
                epilogue = with_rows_like(epilogue, model.epilogue)
            visitor = emit_visitor(epilogue, step.template)
            key = step.template, step.config, visitor.source
            gemms.setdefault(key, []).append((step, visitor))
        else:
            kernels.append(_kernel(step, target, options))
    kernels += [SweepKernel(group, target) for group in sweeps.values()]
    for group in gemms.values():
        members, visitors = zip(*group, strict=True)
        kernels.append(GemmKernel(members, target, options, visitors))
    return kernels
