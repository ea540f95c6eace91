"""Runs the library on a GPU, in stages of under 8 minutes that each leave one archive.

`scripts/gpu pack`, where there is a network, gathers what a machine without one lacks.
PATIENCE=3 triples all time limits, which are meant for 16 cores.
"""

import argparse
import os
import re
import signal
import sys
from pathlib import Path

from gpu_stages import ROOT, pack
from gpu_stages.stage import Settings, Stage
from gpu_stages.stages import STAGES, check_machine
from gpu_stages.suites import SUITES


def _parser() -> argparse.ArgumentParser:
    listed = "\n".join(f"  {name:10} {stage.__doc__}" for name, stage in STAGES.items())
    parser = argparse.ArgumentParser(
        "scripts/gpu",
        description=__doc__,
        epilog=f"stages, all of which run by default:\n{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE")
    add("--out", type=Path, default=ROOT / "build/gpu", help="for the archives (build/gpu)")
    add("--suite", action="append", choices=SUITES, default=[], help="time only this suite")
    add("--python", default="3.12", help="for pack: the other machine's version (3.12)")
    add("--stand-in", action="store_true", help="rehearse at small sizes, with no GPU")
    add("--plant", action="append", default=[], metavar="DEFECT=CONFIG", help=
        "with --stand-in: a fault, hang or wrong-tile in that tile config")  # fmt: skip
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_intermixed_args()
    if options.stages == ["pack"]:
        return pack.make(options.python)
    for name in set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {name}; use pack alone, or {', '.join(STAGES)}")
    if options.plant and not options.stand_in:
        parser.error("--plant needs --stand-in")
    for plant in options.plant:
        if not re.fullmatch(r"(fault|hang|wrong-tile)=\d+x\d+[\w-]*", plant):
            parser.error(f"--plant {plant}: write it like hang=128x128-pingpong")
    if options.out.exists() and not options.out.is_dir():
        parser.error(f"--out {options.out} is not a folder")
    patience = os.environ.get("PATIENCE") or "1"
    if not re.fullmatch(r"[1-9]\d{0,3}(\.\d+)?", patience):
        parser.error(f"PATIENCE must be a number from 1 to 9999, not {patience}")
    settings = Settings(
        options.out.resolve(), float(patience), options.suite, options.stand_in, options.plant
    )
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) is not signal.SIG_IGN:  # as under nohup
            signal.signal(stop, signal.default_int_handler)
    failed = False
    try:
        for name in options.stages or STAGES:
            with Stage(name, settings) as stage:
                if not check_machine(stage):
                    return 2
                STAGES[name](stage)
            failed |= bool(stage.problems)
    except KeyboardInterrupt:
        return 130
    return int(failed)


sys.exit(main())
