"""Timers, and the tables that every benchmark prints."""

import os
import re
import subprocess
import time
from pathlib import Path

import jax


def once(function):
    began = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - began, result


def warm(function, budget=0.5):
    """The fastest call, among as many as fit the budget after a first one that compiles."""
    once(function)
    times = [once(function)[0]]
    while sum(times) < budget:
        times.append(once(function)[0])
    return min(times)


def peak_memory(function):
    """The seconds taken, and the most resident memory added meanwhile. For Linux."""

    def resident(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    return once(function)[0], resident("VmHWM") - before


def process(*arguments, **environment):
    """A new process's wall time, its peak memory and what it printed."""
    began = time.perf_counter()
    options = {
        "env": os.environ | environment,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.DEVNULL,
    }
    with subprocess.Popen(list(map(str, arguments)), text=True, **options) as child:
        peak = 0
        while child.poll() is None:
            found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
            peak = 1024 * int(found[1]) if found else peak
            time.sleep(0.005)
        assert child.returncode == 0, arguments
        return time.perf_counter() - began, peak, child.stdout.read()


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)):
        if seconds >= size or unit == "ns":
            return f"{float(f'{seconds / size:.2g}'):,g} {unit}"


def megabytes(size):
    return f"{max(size, 0) / 1e6:,.0f} MB"


def times(ratio):
    return f"{float(f'{ratio:.2g}'):,g}×"


def heading(*columns):
    print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def row(*cells):
    """Floats are durations."""
    cells = (duration(cell) if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(cells)} |", flush=True)
