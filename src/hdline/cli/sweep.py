"""`hdline sweep`."""

import io
import tomllib
from pathlib import Path

import jax
import numpy as np
import xarray
from tqdm import tqdm

from hdline.cli.files.config import ConfigFile
from hdline.cli.files.output import Output, as_image
from hdline.cli.sweep_config import SweepConfig
from hdline.support.disk import write_whole
from hdline.sweeps import pictures
from hdline.sweeps.store import Store, only_writer
from hdline.sweeps.sweep import Sweep

_RESULTS, _RECORD = "sweep.nc", "resolved.toml"


def main(file: ConfigFile, out: Path, force: bool, dry_run: bool) -> None:
    config = SweepConfig(file)
    if dry_run:
        _print_estimate(config.plan)
        return
    names = [_RESULTS, *(f"{name}.png" for name in config.plots)]
    output = Output(out, names, _RECORD, config.record(), force)
    with only_writer(out, jax.process_index()):
        output.refuse_to_overwrite()  # Another sweep may have ended since the first look.
        if (results := _run(config.plan, output)) is not None:
            _report(results, config, out)


def _print_estimate(plan: Sweep) -> None:
    cells, size, seconds = plan.estimate()
    axes = " × ".join(f"{len(axis.values):,} {axis.name}" for axis in plan.grid.axes)
    print(f"cells: {cells:,} ({axes})")
    print(f"memory: {tqdm.format_sizeof(size, 'B')} of results, and twice that while writing")
    print(f"estimated time: {tqdm.format_interval(seconds + 1)}, not counting compilation")


def _run(plan: Sweep, output: Output) -> xarray.Dataset | None:
    """Start, resume or reread the sweep. Only the first process gets the results."""
    out, record, is_first = output.folder, output.record, jax.process_index() == 0
    store, is_repeat = Store(out, record), output.is_repeat
    if is_first and not is_repeat:
        (out / _RESULTS).unlink(missing_ok=True)
        store.clear_others()
        write_whole(out, {_RECORD: record})
    is_finished = is_repeat and (out / _RESULTS).is_file()
    results = _finished(out / _RESULTS) if is_finished else plan.run(store, progress=is_first)
    if jax.process_count() > 1:
        jax.distributed.shutdown()  # Waits until no process still reads the chunks.
    if not is_first:
        return None
    if not is_finished:
        provenance = tomllib.loads(record.decode())["provenance"]
        versions = "; ".join(f"{name} {v}" for name, v in provenance.items() if name != "files")
        results.attrs |= {"config": record.decode(), "versions": versions}
        write_whole(out, {_RESULTS: results.to_netcdf(engine="scipy")})
    store.clear()
    return results


def _finished(path: Path) -> xarray.Dataset:
    try:
        return xarray.load_dataset(io.BytesIO(path.read_bytes()), engine="scipy")
    except ValueError, TypeError, IndexError:
        raise ValueError(f"{path} is damaged. Pass --force to make it again.") from None


def _report(results: xarray.Dataset, config: SweepConfig, out: Path) -> None:
    names, counts = np.unique(results["status"].values.astype(str), return_counts=True)
    kind = "runs" if "run" in results.dims else "cells"
    print(f"{kind}: {', '.join(f'{n:,} {name}' for name, n in zip(names, counts, strict=True))}")
    for error in results.attrs.get("errors", "").splitlines()[:3]:
        print(f"invalid: {error}")
    written = [_RESULTS, _RECORD]
    for name in config.plots:
        try:
            figure, finding = pictures.PICTURES[name](results)
        except ValueError as error:  # The results are safe, and worth more than a picture.
            print(f"no {name}.png: {error}")
            continue
        write_whole(out, {f"{name}.png": as_image(figure)})
        written.append(f"{name}.png")
        print(finding, end="\n" * bool(finding))
    print(f"wrote {', '.join(written)} in {out}")
