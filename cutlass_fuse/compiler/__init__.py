"""CUDA C++ to cubins, through NVRTC, the splicer, ptxas and a disk cache."""

from cutlass_fuse.compiler.binary import Binary, Resources
from cutlass_fuse.compiler.build import build_gemm, build_kernel

__all__ = ["Binary", "Resources", "build_gemm", "build_kernel"]
