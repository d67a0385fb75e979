"""Run the engines' tests and the headline benchmarks on JAX's default device, and write a report.

Each stage is a process of its own with a time limit, so a hang or a crash still leaves a report.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hdline.support.cores import usable_cores

ROOT = Path(__file__).parents[1]
PYTEST = f"pytest -q --tb=short -n {min(usable_cores(), 6)} --dist worksteal --as-users-compile"
STAGES = {
    "Benchmarks": ("benchmarks headline", 170),
    "Tests": (f"{PYTEST} @tests/subsets/engines.txt", 290),
}


def run(arguments, seconds):
    """Whether the stage passed, how it ended, and what it printed."""
    # Without this, the first of pytest's workers would take most of a GPU's memory.
    settings = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
    command, began = [sys.executable, "-m", *arguments.split()], time.perf_counter()
    with tempfile.TemporaryFile("w+", encoding="utf-8") as log:
        try:
            status = subprocess.call(
                command, cwd=ROOT, env=settings, stdout=log, stderr=log, timeout=seconds
            )
            ending = f"Failed with status {status}" if status else "Finished"
        except subprocess.TimeoutExpired:
            ending = "Stopped at its time limit"
        log.seek(0)
        return (
            ending == "Finished",
            f"{ending} after {time.perf_counter() - began:.0f} s.",
            log.read(),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("report", type=Path, help="the Markdown file to write")
    report, text, passed = parser.parse_args().report, "# hdline on this machine\n", []
    report.parent.mkdir(parents=True, exist_ok=True)
    for title, stage in STAGES.items():
        has_passed, ending, printed = run(*stage)
        printed = printed if has_passed and title == "Benchmarks" else f"```\n{printed}```\n"
        print(section := f"\n## {title}\n\n{ending}\n\n{printed}", flush=True)
        report.write_text(text := text + section, encoding="utf-8")
        passed.append(has_passed)
    print(f"wrote {report}")
    sys.exit(not all(passed))
