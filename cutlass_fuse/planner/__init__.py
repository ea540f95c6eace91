"""Cuts a fusion into the fewest passes over memory."""

from cutlass_fuse.planner.kernels import GemmKernel, Kernel
from cutlass_fuse.planner.options import Options
from cutlass_fuse.planner.plan import Plan
from cutlass_fuse.planner.planning import plan_array, plan_fusion

__all__ = ["GemmKernel", "Kernel", "Options", "Plan", "plan_array", "plan_fusion"]
