"""The wheels that a usual GPU image lacks, and their installation with no network."""

import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_stages import ROOT

WHEELS, SITE = ROOT / "build/wheels", ROOT / "build/site"
ARCHIVE = ROOT / "build/cutlass-fuse-gpu.tar.gz"
# Such an image has torch with NVRTC, cuda-bindings, a CUDA toolkit, NumPy, SciPy and pytest.
_PACKED = ("expecttest", "msgspec", "nvidia-cuda-cccl", "nvidia-cutlass")
_PLATFORMS = ("manylinux2014_x86_64", "manylinux_2_28_x86_64")
_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet")


def _requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    every = [*project["dependencies"], *project["optional-dependencies"]["test"]]
    return [each for each in every if re.split(r"[^\w-]", each)[0] in _PACKED]


def make(python: str) -> int:
    """Downloads the wheels, and makes one archive of them and the checkout."""
    wanted = [f"--python-version={python}", *(f"--platform={each}" for each in _PLATFORMS)]
    with TemporaryDirectory() as folder:  # If this fails, the last pack stays whole.
        download = ["download", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
        if status := subprocess.run([*_PIP, *download, *wanted, *_requirements()]).returncode:
            return status
        shutil.rmtree(WHEELS, ignore_errors=True)
        WHEELS.mkdir(parents=True)
        for wheel in Path(folder).iterdir():
            shutil.copy(wheel, WHEELS)
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    with tarfile.open(ARCHIVE, "w:gz") as archive:
        for path in [*(ROOT / name for name in names.split("\0") if name), WHEELS]:
            if path.exists():
                archive.add(path, "cutlass-fuse" / path.relative_to(ROOT))
    size = ARCHIVE.stat().st_size / 2**20
    print(
        f"{ARCHIVE.relative_to(ROOT)}: {size:.1f} MiB, the checkout with {WHEELS.relative_to(ROOT)}"
    )
    return 0


def install_command() -> list[str] | None:
    """What puts the wheels that this Python lacks into `SITE`, if it lacks any."""
    places = [str(SITE), *sys.path]
    lacking = [
        str(wheel)
        for wheel in sorted(WHEELS.glob("*.whl"))
        if not any(metadata.distributions(name=wheel.name.partition("-")[0], path=places))
    ]
    options = ["--no-index", "--no-deps", "--no-compile", "--upgrade", f"--target={SITE}"]
    return [*_PIP, "install", *options, *lacking] if lacking else None
