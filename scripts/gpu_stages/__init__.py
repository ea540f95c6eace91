"""What `scripts/gpu` runs. Until the pack is installed, it may import only the standard library."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
