"""A functional PTX emulator: it runs, on the CPU, the very PTX and parameters meant for a GPU.

It shares no code with the emitters, so that a mistake in a layout cannot cancel itself.
"""

from cutlass_fuse.emulator.device import Device, LaunchRecord
from cutlass_fuse.emulator.errors import (
    DeadlockError,
    EmulatorError,
    InvalidArgumentError,
    MemoryAccessError,
    RaceError,
    UnsupportedError,
)
from cutlass_fuse.emulator.grid import Mode
from cutlass_fuse.emulator.module import Module

__all__ = [
    "DeadlockError",
    "Device",
    "EmulatorError",
    "InvalidArgumentError",
    "LaunchRecord",
    "MemoryAccessError",
    "Mode",
    "Module",
    "RaceError",
    "UnsupportedError",
]
