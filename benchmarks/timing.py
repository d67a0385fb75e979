"""Timers, and the table that every benchmark prints into."""

import time

import jax


def once(function):
    began = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - began, result


def warm(function, budget=1.0):
    """The fastest call, among as many as fit the budget after a first one that compiles."""
    once(function)
    times = [once(function)[0]]
    while sum(times) < budget:
        times.append(once(function)[0])
    return min(times)


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size or unit == "µs":
            return f"{seconds / size:.3g} {unit}"


def heading(*columns):
    print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def row(name, ours, other, *notes, inverse=False):
    """Two times, and how many times longer the second is; or the first, if `inverse`."""
    ratio = ours / other if inverse else other / ours
    cells = name, duration(ours), duration(other), f"{float(f'{ratio:.3g}'):g}×", *notes
    print(f"| {' | '.join(cells)} |", flush=True)
