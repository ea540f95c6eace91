"""Stands in for compute-sanitizer: takes its options, runs the command, and reports as it does.

It checks nothing itself. The stand-in driver's emulator does, and so fails the test.
"""

import argparse
import subprocess
import sys

if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--tool", choices=["memcheck", "racecheck", "initcheck", "synccheck"])
    parser.add_argument("--target-processes", choices=["application-only", "all"])
    parser.add_argument("--report-api-errors", choices=["all", "explicit", "no"])
    for option in ("--launch-timeout", "--error-exitcode", "--print-limit"):
        parser.add_argument(option, type=int)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    command = parser.parse_args().command
    print("========= COMPUTE-SANITIZER", flush=True)
    status = subprocess.run(command).returncode
    if status:
        print("========= Target application returned an error")
    print("========= ERROR SUMMARY: 0 errors")
    sys.exit(status)
