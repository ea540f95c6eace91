"""An epilogue that no library ships: a scaled product, a branch, a residual and a row statistic."""

import torch

import cutlass_fuse as cf


@cf.fuse
def layer(x, w, residual, scale):
    y = (x @ w.T) * scale
    y = cf.log1p(y) if y > 0 else cf.expm1(y)  # Decided for each element.
    y += residual
    return y, y.float().square().mean(-1)


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
x, w, residual = (
    torch.randn(shape, dtype=torch.bfloat16, device=device)
    for shape in [(512, 256), (1024, 256), (512, 1024)]
)
y, mean_square = layer(x, w, residual, 1 / 16)
print(layer.plan(x, w, residual, 1 / 16))

product = x.double() @ w.double().T / 16
expected = torch.where(product > 0, product.log1p(), product.expm1()) + residual
print(f"largest relative error: {((y - expected) / (1 + expected.abs())).abs().max():.4f}")
