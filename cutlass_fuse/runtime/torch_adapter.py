"""torch tensors. Imported only once the user has imported torch."""

from collections.abc import Hashable, Sequence
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from cutlass_fuse.dtypes import DType, as_dtype
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.proxies import BINARY
from cutlass_fuse.frontend.registry import is_method
from cutlass_fuse.ir.nodes import Val
from cutlass_fuse.runtime.device import Device
from cutlass_fuse.runtime.library import Array, GpuLibrary, Site, element_spec
from cutlass_fuse.specs import MAX_ALIGNMENT, TensorSpec

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.long_name) for dtype in DType}
# torch and NumPy exchange no bf16 or fp8, so all floats cross as integers of their size.
_BITS = {1: DType.u8, 2: DType.i16, 4: DType.i32, 8: DType.i64}

_OPERATORS = {f"__{side}{name}__" for name in (*BINARY, "getitem") for side in ("", "r")}

_C = torch._C
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """A view of a CPU tensor."""
    dtype = as_dtype(tensor.dtype)
    bits = tensor.detach().resolve_neg().view(TORCH_DTYPES[_BITS[dtype.itemsize]])
    # `.numpy()` would fix the storage's size for good, and FSDP frees weights by resizing them.
    array = np.from_dlpack(bits)
    if not array.flags.writeable:  # torch 2.8 exports a DLPack too old to say that it is.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return array.view(dtype.numpy)


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    dtype = as_dtype(array.dtype)
    return torch.from_numpy(array.view(_BITS[dtype.itemsize].numpy)).view(TORCH_DTYPES[dtype])


def random_seeds(count: int, device: torch.device | str) -> Sequence[torch.Tensor]:
    """Drawn on the device, so a graph draws anew on replay, and a restored generator repeats."""
    if count == 1:
        return (torch.empty((), dtype=torch.int64, device=device).random_(),)
    return torch.empty(count, dtype=torch.int64, device=device).random_().unbind()


def is_wrapper(kind: type) -> bool:
    """Whether it is a subclass, like FakeTensor, that stands for data rather than holding it."""
    return issubclass(kind, torch.Tensor) and kind.__torch_dispatch__ is not _PLAIN_DISPATCH


@lru_cache(maxsize=256)
def _overridden(kind: type) -> str | None:
    """A method by which a subclass of Tensor gives an op another meaning."""
    for base in kind.__mro__[: kind.__mro__.index(torch.Tensor)]:
        for name, member in vars(base).items():
            if name == "__torch_function__" and member is not _C._disabled_torch_function_impl:
                return name
            if is_method(name) or name in _OPERATORS:
                return name
    return None


def is_intercepting() -> bool:
    """Whether something watches torch's operators, and would miss a kernel launched directly."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
    )


def is_recording(operands: Sequence[Any]) -> bool:
    """Whether autograd must hear of a call on these."""
    if torch.is_grad_enabled():
        for operand in operands:
            if getattr(operand, "requires_grad", False):
                return True
    return False


def autocast_state() -> tuple[tuple[str, DType], ...] | None:
    """The dtype for each type of device that has autocast on."""
    if not _C._is_any_autocast_enabled():
        return None
    return tuple(
        (kind, as_dtype(torch.get_autocast_dtype(kind)))
        for kind in ("cpu", "cuda")
        if torch.is_autocast_enabled(kind)
    )


class _TorchSite(Site):
    """torch's allocator orders reuse by stream, and gives a graph under capture its own pool."""

    def __init__(self, device: Device, place: torch.device) -> None:
        self.device = device
        self._place = place
        self._ordinal = place.index

    def stream(self) -> int:
        return _C._cuda_getCurrentRawStream(self._ordinal)

    def borrow(self, array: Array, written: bool) -> tuple[TensorSpec, int] | None:
        return None if array.is_neg() else (TORCH.spec(array), array.data_ptr())

    def allocate(self, spec: TensorSpec) -> tuple[Array, int]:
        dtype = TORCH_DTYPES[spec.dtype]
        tensor = torch.empty_strided(spec.shape, spec.strides, dtype=dtype, device=self._place)
        return tensor, tensor.data_ptr()


class Torch(GpuLibrary):
    name = "torch"
    rank = 3

    def place(self, array: Array) -> str:
        if array.layout != torch.strided or array.is_nested:
            layout = "nested" if array.is_nested else str(array.layout).removeprefix("torch.")
            way = "`.values()` or `.unbind()`" if array.is_nested else "`.to_dense()`"
            raise FusionError(f"{layout} tensors are not supported", hint=f"pass its {way}")
        if array.is_quantized:
            raise FusionError("quantized tensors are not supported", hint="pass its `.int_repr()`")
        if array.device.type not in ("cpu", "cuda", "meta"):
            raise FusionError(f"cannot run on {array.device}", hint="use a CUDA or CPU tensor")
        return str(array.device)

    def spec(self, array: Array) -> TensorSpec:
        # Storage starts aligned; a meta or fake tensor has only its offset into it to go by.
        has_data = not (array.is_meta or is_wrapper(type(array))) and _C._has_storage(array)
        address = array.data_ptr() if has_data else array.storage_offset() * array.itemsize
        return element_spec(array.shape, array.dtype, array.stride(), address)

    def dtype(self, array: Array) -> DType:
        return as_dtype(array.dtype)

    def check_data(self, array: Array, name: str) -> None:
        if is_wrapper(type(array)):
            raise FusionError(
                f"{name} is a {type(array).__name__}, which holds no data of its own",
                hint="pass the plain tensor inside it, such as a DTensor's `.to_local()`",
            )
        if method := _overridden(type(array)):  # type: ignore[arg-type]
            raise FusionError(
                f"{name} is a {type(array).__name__}, whose own `{method}` a kernel would skip",
                hint="if it changes no value, pass `.as_subclass(torch.Tensor)`",
            )
        if array.numel() and not array.is_meta and not array.untyped_storage().nbytes():
            raise FusionError(f"the storage of {name} has been freed")

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return to_numpy(array)

    def from_numpy(self, array: NDArray[Any]) -> Array:
        return from_numpy(array)

    @cache  # noqa: B019  # There is one instance, and it lasts as long as the process.
    def site(self, ordinal: int) -> Site:
        from cutlass_fuse.runtime.driver import gpu

        return _TorchSite(gpu(ordinal), torch.device("cuda", ordinal))

    def full(self, scalar: NDArray[Any], like: Array) -> Array:
        dtype = TORCH_DTYPES[as_dtype(scalar.dtype)]
        return torch.full((), scalar.item(), dtype=dtype, device=like.device)

    def meta(self, value: Val) -> Array:
        return torch.empty(value.shape, dtype=TORCH_DTYPES[value.dtype], device="meta")

    def check_writable(self, array: Array) -> None:
        if array.is_neg():
            raise FusionError("`out` is a negated view", hint="pass a plain tensor")

    def assign(self, out: Array, value: Array) -> None:
        out.detach().copy_(value.detach())

    def mark_written(self, arrays: Sequence[Array]) -> None:
        _C._increment_version(arrays)

    def draw_seeds(self, count: int, like: Array) -> Sequence[Array | int]:
        return random_seeds(count, like.device)

    def can_read(self, operands: Sequence[Any]) -> bool:
        """Whether `read` tells the device, and the addresses that kernels get are not a copy's."""
        tensors = [x for x in operands if type(x) not in (int, float)]
        return bool(tensors) and all(
            isinstance(x, torch.Tensor) and x.is_cuda and not x.is_neg() for x in tensors
        )

    def read(
        self, operands: Sequence[Any], out: Sequence[Array] | None
    ) -> tuple[Hashable, list[Any]]:
        """All that a plan depends on, and the addresses and numbers that vary within it.

        This runs on every call, so it checks nothing: what is not a dense tensor or a number raises
        AttributeError or RuntimeError, or gives a key that no plan was ever stored under.
        """
        key: list[Any] = [out is None]
        values = []
        for x in operands if out is None else (*operands, *out):
            kind = type(x)
            if kind is float or kind is int:
                key.append(None)
                values.append(x)
            else:
                address = x.data_ptr()
                alignment = address % MAX_ALIGNMENT if address else None  # None: freed, or empty
                key += (kind, x.shape, x.stride(), x.dtype, x.device, alignment, x.is_neg())
                values.append(address)
        return tuple(key), values


TORCH = Torch()
