"""torch layers made of fused functions, and `fuse_model`, which puts them into existing models."""

from cutlass_fuse.nn.layers import MLP, GatedMLP, Linear, QKVRope
from cutlass_fuse.nn.loss import LinearCrossEntropy, linear_cross_entropy
from cutlass_fuse.nn.swap import fuse_model

__all__ = [
    "MLP",
    "GatedMLP",
    "Linear",
    "LinearCrossEntropy",
    "QKVRope",
    "fuse_model",
    "linear_cross_entropy",
]
