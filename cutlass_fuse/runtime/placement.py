"""Which device a call runs on, and which library its results are of."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.target import Target, target_for
from cutlass_fuse.runtime.device import Device, DeviceInfo
from cutlass_fuse.runtime.emulation import current_emulation
from cutlass_fuse.runtime.library import Array, Library, library_of
from cutlass_fuse.runtime.numpy_adapter import NUMPY

DEFAULT_ARCH = "sm_90a"


class Placement(NamedTuple):
    """`example` is an array that is there, or None in a call without arrays."""

    library: Library
    place: str
    example: Array

    @property
    def ordinal(self) -> int | None:
        """Of the GPU."""
        kind, _, number = self.place.partition(":")
        return int(number) if kind == "cuda" else None


def find_placement(values: Sequence[Any], names: Sequence[str] = ()) -> Placement:
    """Where the arrays among `values` are. As in torch, a rank-0 CPU tensor goes anywhere."""
    found: dict[tuple[Library, str], int] = {}
    for position, value in enumerate(values):
        library = library_of(value)
        if library is not None:
            known = found.setdefault((library, library.place(value)), position)
            if value.ndim and not values[known].ndim:
                found[library, library.place(value)] = position
    if not found:
        return Placement(NUMPY, "cpu", None)

    library, place = leader = max(found, key=lambda each: (each[1] != "cpu", each[0].rank))
    for (other_library, other_place), position in found.items():
        if (other_library, other_place) == leader:
            continue
        if other_place == "cpu" and (place == "cpu" or not values[position].ndim):
            continue
        first, second = (
            names[at] if at < len(names) else "a tensor" for at in (found[leader], position)
        )
        if other_place == place:
            raise FusionError(
                f"{first} is {library.name}'s but {second} is {other_library.name}'s",
                hint="convert one with `from_dlpack`, which makes no copy",
            )
        raise FusionError(
            f"{first} is on {place} but {second} is on {other_place}",
            hint="move them to one device",
        )
    return Placement(library, place, values[found[leader]])


def current_device() -> Device | None:
    """The emulated device inside `cf.emulate`, or else this thread's GPU if there is one."""
    emulated = current_emulation()
    if emulated is not None:
        return emulated
    from cutlass_fuse.runtime import driver

    return None if driver.unavailable_reason() else driver.gpu(driver.current_ordinal())


def device_for(values: Sequence[Any]) -> Device | None:
    """The GPU of the arrays, or else the current device."""
    ordinal = find_placement(values).ordinal
    if ordinal is None:
        return current_device()
    from cutlass_fuse.runtime.driver import gpu

    return gpu(ordinal)


def _current_info() -> DeviceInfo | None:
    """What `current_device` would give, but CUDA is not started for it."""
    if emulated := current_emulation():
        return emulated
    from cutlass_fuse.runtime import driver, survey

    return survey.first_gpu() if driver.is_idle() else current_device()


def planned_device(values: Sequence[Any], arch: str | None) -> DeviceInfo | None:
    """The device that a plan is made for: that of the arrays, or the current one, if of `arch`."""
    device: DeviceInfo | None
    if find_placement(values).ordinal is not None:
        device = device_for(values)
    else:
        try:
            device = _current_info()
        except FusionError:  # A GPU that is too old does not stop planning for another.
            if arch is None:
                raise
            return None
    if device is None or (arch is not None and device.target.arch != target_for(arch).arch):
        return None
    return device


def target_of(arch: str | None = None, values: Sequence[Any] = ()) -> Target:
    """The GPU at hand if it is of `arch`, or else that architecture's usual one."""
    device = planned_device(values, arch)
    return target_for(arch or DEFAULT_ARCH) if device is None else device.target
