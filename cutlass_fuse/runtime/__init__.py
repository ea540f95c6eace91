"""Runs plans: on a GPU through the CUDA driver, in the emulator, or with NumPy."""

from cutlass_fuse.runtime.device import Device, DeviceInfo, DriverError
from cutlass_fuse.runtime.emulation import (
    EmulatedDevice,
    current_emulation,
    emulate,
    using_emulation,
)
from cutlass_fuse.runtime.executable import Executable
from cutlass_fuse.runtime.placement import current_device, target_of
from cutlass_fuse.runtime.problem import Problem
from cutlass_fuse.runtime.runner import Runner, forget_plans

__all__ = [
    "Device",
    "DeviceInfo",
    "DriverError",
    "EmulatedDevice",
    "Executable",
    "Problem",
    "Runner",
    "current_device",
    "current_emulation",
    "emulate",
    "forget_plans",
    "target_of",
    "using_emulation",
]
