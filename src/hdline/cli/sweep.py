"""`hdline sweep`."""

import io
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray
from tqdm import tqdm

from hdline.cli.files.config import ConfigFile
from hdline.cli.files.output import as_image, as_record
from hdline.cli.sweep_config import SweepConfig
from hdline.sweeps import pictures
from hdline.sweeps.store import Store, only_writer, write_whole

_RESULTS, _RECORD = "sweep.nc", "resolved.toml"


def main(
    config: ConfigFile,
    out: Path,
    force: bool,
    dry_run: bool,
    distributed: bool,
    coordinator: str | None,
    processes: int | None,
    process_id: int | None,
) -> None:
    if not distributed and [coordinator, processes, process_id].count(None) in (1, 2):
        raise ValueError("--coordinator, --processes and --process-id must be given together.")
    if distributed or coordinator:
        # Processes share nothing but files, so they need no channel for arrays.
        jax.config.update("jax_cpu_collectives_implementation", None)
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            coordinator_bind_address=coordinator,
            cluster_detection_method=None if distributed else "deactivate",
        )
    settings = SweepConfig(config)
    if dry_run:
        cells, size, seconds = settings.plan.estimate()
        axes = " × ".join(f"{len(axis.values):,} {axis.name}" for axis in settings.plan.grid.axes)
        print(f"cells: {cells:,} ({axes})")
        print(f"memory: {tqdm.format_sizeof(size, 'B')} of results, and twice that while writing")
        print(f"estimated time: {tqdm.format_interval(seconds + 1)}, not counting compilation")
        return

    record, is_first = as_record(settings.record()), jax.process_index() == 0
    with only_writer(out, jax.process_index()):
        store = Store(out, record)
        is_same = _claim(out, record, force, [f"{name}.png" for name in settings.plots])
        if is_first and not is_same:
            (out / _RESULTS).unlink(missing_ok=True)
            store.clear_others()
            write_whole(out / _RECORD, record)
        if is_finished := is_same and (out / _RESULTS).is_file():
            results = _finished(out / _RESULTS)
        else:
            results = settings.plan.run(store, progress=is_first)
        if jax.process_count() > 1:
            jax.distributed.shutdown()  # Waits until no process still reads the chunks.
        if not is_first:
            return
        if not is_finished:
            provenance = tomllib.loads(record.decode())["provenance"]
            versions = "; ".join(f"{name} {v}" for name, v in provenance.items() if name != "files")
            results.attrs |= {"config": record.decode(), "versions": versions}
            write_whole(out / _RESULTS, results.to_netcdf(engine="scipy"))
        store.clear()
        _report(results, settings, out)


def _finished(path: Path) -> xarray.Dataset:
    try:
        return xarray.load_dataset(io.BytesIO(path.read_bytes()), engine="scipy")
    except (ValueError, TypeError, IndexError):
        raise ValueError(f"{path} is damaged. Pass --force to make it again.") from None


def _claim(out: Path, record: bytes, force: bool, pictures: list[str]) -> bool:
    """Whether the folder holds this same sweep. Another is refused, unless it is forced out."""
    before = (out / _RECORD).read_bytes() if (out / _RECORD).is_file() else None
    if before == record or force:
        return not force
    advice = "Choose another --out, or pass --force to start again."
    if before is not None:
        old, new = (dict(_entries(tomllib.loads(text.decode()))) for text in (before, record))
        changed = [_plainly(key) for key in {**old, **new} if old.get(key) != new.get(key)]
        raise ValueError(
            f"{out} holds another run: {', '.join(changed[:4]) or _RECORD} changed. {advice}"
        )
    for name in (_RESULTS, *pictures):
        if (out / name).exists():
            raise ValueError(f"{out} holds {name} from another run. {advice}")
    return False


def _entries(table: Mapping[str, Any], prefix: str = "") -> Any:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{key}.")
        else:
            yield prefix + key, repr(value)


def _plainly(key: str) -> str:
    if key.startswith("provenance.files."):
        return f"the data file {key.removeprefix('provenance.files.')}"
    return (
        key.replace("provenance.", "the version of ")
        if "provenance." in key
        else f"the config's {key}"
    )


def _report(results: xarray.Dataset, settings: SweepConfig, out: Path) -> None:
    names, counts = np.unique(results["status"].values.astype(str), return_counts=True)
    kind = "runs" if "run" in results.dims else "cells"
    print(f"{kind}: {', '.join(f'{n:,} {name}' for name, n in zip(names, counts, strict=True))}")
    for error in results.attrs.get("errors", "").splitlines()[:3]:
        print(f"invalid: {error}")
    written = [_RESULTS, _RECORD]
    for name in settings.plots:
        try:
            figure, finding = pictures.PICTURES[name](results)
        except ValueError as error:  # The results are safe, and worth more than a picture.
            print(f"no {name}.png: {error}")
            continue
        write_whole(out / f"{name}.png", as_image(figure))
        written.append(f"{name}.png")
        print(finding, end="\n" * bool(finding))
    print(f"wrote {', '.join(written)} in {out}")
