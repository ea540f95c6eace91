"""What the emulator raises."""


class EmulatorError(RuntimeError):
    """A kernel did something that a GPU would refuse, or that has no defined result."""


class InvalidArgumentError(EmulatorError):
    """A launch or a tensor map that the driver would refuse."""


class MemoryAccessError(EmulatorError):
    """An access that is out of bounds, misaligned, or a write to read-only memory."""


class RaceError(EmulatorError):
    """Two accesses that no barrier, wait or fence puts in order."""


class DeadlockError(EmulatorError):
    """The kernel would never end."""


class UnsupportedError(EmulatorError):
    """PTX that the emulator does not implement."""
