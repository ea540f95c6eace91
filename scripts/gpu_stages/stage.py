"""One stage: commands under one time limit, and an archive that is kept up to date."""

import io
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from gpu_stages import ROOT
from gpu_stages.pack import SITE

SECONDS = 440  # With the grace and the last archive, that is under 8 minutes.
_GRACE_SECONDS = 10  # between Ctrl-C, on which a command saves its work, and a kill
_SAVE_SECONDS = 10
_LOG_BYTES = 2**21  # of the start of each log, and of its end


@dataclass(frozen=True)
class Settings:
    out: Path
    patience: float
    suites: Sequence[str]
    stand_in: bool
    plants: Sequence[str]


class Stage:
    """Whatever is in `folder` goes into the archive. What it is told goes into `summary.txt`."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, settings
        self.problems: list[str] = []
        self.archive = settings.out / f"{name}.tar.gz"
        self._start = time.monotonic()
        self._temporary = TemporaryDirectory(prefix="cutfuse-stage-")
        self.folder = Path(self._temporary.name)

    def __enter__(self) -> Self:
        self.settings.out.mkdir(parents=True, exist_ok=True)
        if self.archive.exists():  # It may be all that is left of an earlier visit.
            stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(self.archive.stat().st_mtime))
            self.archive.rename(self.archive.with_name(f"{self.name}-{stamp}.tar.gz"))
        self.say(f"== {self.name}")
        if self.settings.stand_in:
            self.say("A rehearsal on the stand-in driver: no time below is a measurement.")
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        if kind is not None:
            self.problem(
                "interrupted" if kind is KeyboardInterrupt else f"{kind.__name__}: {error}"
            )
        verdict = f"problems: {len(self.problems)}" if self.problems else "all is well"
        self.say(f"== {self.name}: {verdict}, in {self.elapsed:.0f} s; see {self.archive}")
        self.save()
        self._temporary.cleanup()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def seconds_left(self) -> float:
        return SECONDS * self.settings.patience - self.elapsed

    def say(self, text: str) -> None:
        with (self.folder / "summary.txt").open("a", encoding="utf-8") as summary:
            print(text, file=summary)
        with suppress(OSError):  # The terminal may be gone.
            print(text, flush=True)

    def problem(self, text: str) -> None:
        self.problems.append(text)
        self.say(f"PROBLEM: {text}")

    def log(self, step: str) -> str:
        return (self.folder / f"{step}.log").read_text(encoding="utf-8", errors="replace")

    def save(self) -> None:
        partial = self.archive.with_suffix(".partial")
        with tarfile.open(partial, "w:gz", compresslevel=3) as archive:
            for path in sorted(self.folder.rglob("*")):
                with suppress(FileNotFoundError, IsADirectoryError):  # Commands are still writing.
                    data = path.read_bytes()
                    if path.suffix == ".log" and len(data) > 2 * _LOG_BYTES:
                        data = data[:_LOG_BYTES] + b"\n...\n" + data[-_LOG_BYTES:]
                    entry = tarfile.TarInfo(f"{self.name}/{path.relative_to(self.folder)}")
                    entry.size, entry.mtime = len(data), int(time.time())
                    archive.addfile(entry, io.BytesIO(data))
        partial.replace(self.archive)

    def keep_profiles(self) -> None:
        """Puts what was measured into the checkout's `profiles`, where later calls find it."""
        if not self.settings.stand_in and (self.folder / "profiles").exists():
            shutil.copytree(self.folder / "profiles", ROOT / "profiles", dirs_exist_ok=True)

    def cutfuse(self) -> list[str]:
        if self.settings.stand_in:
            return [sys.executable, "-m", "support.rehearsal", *self.settings.plants, "--"]
        return [sys.executable, "-m", "cutlass_fuse.cli.main"]

    def _environment(self) -> dict[str, str]:
        paths = [ROOT, SITE, ROOT / "tests", os.environ.get("PYTHONPATH")]
        return {
            "CUTFUSE_CACHE_DIR": str(ROOT / ".cache"),
            **os.environ,
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "PYTHONUNBUFFERED": "1",
        }

    def run(
        self,
        step: str,
        command: Sequence[str | Path],
        environment: Mapping[str, str] = {},
        share: float = 1,
        silence: float = SECONDS,
    ) -> int | None:
        """The exit status. None if the command was stopped, when it had used its `share` of the
        time that was left, or had printed nothing for `silence` seconds."""
        deadline = time.monotonic() + share * self.seconds_left
        path, silence = self.folder / f"{step}.log", silence * self.settings.patience
        with path.open("wb") as log:
            child = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**self._environment(), **environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        try:
            while (left := deadline - time.monotonic()) > 0:
                with suppress(subprocess.TimeoutExpired):
                    return child.wait(min(left, _SAVE_SECONDS))
                self.save()
                if time.time() - path.stat().st_mtime > silence:
                    break
            return None
        finally:
            _stop(child)
            self.save()


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Ends the command and all that it started. One that waits in the driver ignores Ctrl-C."""
    try:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                child.wait(_GRACE_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
