"""Join the processes of a sweep that runs on several machines."""

import ipaddress
import os
import socket
from pathlib import Path

import jax

from hdline.support.internals import cluster_client

_WAIT_MS = 300_000


def join(
    distributed: bool, coordinator: str | None, processes: int | None, process_id: int | None
) -> None:
    """Does nothing for a sweep in one process. It must come before JAX opens its devices."""
    if not distributed and [coordinator, processes, process_id].count(None) in (1, 2):
        raise ValueError("--coordinator, --processes and --process-id must be given together.")
    if not (distributed or coordinator):
        return
    # Processes share nothing but files, so they need no channel for arrays.
    jax.config.update("jax_cpu_collectives_implementation", None)
    # This service would catch SIGTERM, which is how a scheduler asks a job to stop.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        coordinator_bind_address=coordinator and bind_address(coordinator),
        cluster_detection_method=None if distributed else "deactivate",
    )
    if processes is not None and process_id is not None:
        hosts = _hosts(processes, process_id)
        share = gpu_share(hosts, process_id, _gpu_count())
        # Under Slurm, or if the user has chosen, JAX has already narrowed the GPUs.
        if share and jax.config.values["jax_cuda_visible_devices"] == "all":
            jax.config.update("jax_cuda_visible_devices", ",".join(map(str, share)))


def bind_address(coordinator: str) -> str:
    """Where process 0 listens: at the given address, unless only this machine could reach that.

    Debian maps a machine's own name to 127.0.1.1, where the other machines map it to the real one.
    """
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal():
        raise ValueError(f"--coordinator must be HOST:PORT, but it is {coordinator!r}.")
    try:
        found = {str(entry[4][0]) for entry in socket.getaddrinfo(host.strip("[]"), port)}
    except socket.gaierror:
        raise ValueError(f"--coordinator names the host {host!r}, which is not known.") from None
    is_meant_locally = host.lower().startswith("localhost") or host.strip("[]") in found
    is_local = all(ipaddress.ip_address(address).is_loopback for address in found)
    return f"[::]:{port}" if is_local and not is_meant_locally else coordinator


def gpu_share(hosts: list[str], process_id: int, gpus: int) -> list[int]:
    """This process's GPUs, where those with the same entry in `hosts` see the same ones."""
    rank, peers = hosts[:process_id].count(hosts[process_id]), hosts.count(hosts[process_id])
    return list(range(rank % gpus, gpus, peers)) if gpus else []


def _hosts(processes: int, process_id: int) -> list[str]:
    client = cluster_client()
    own = f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES')}"
    client.key_value_set(f"hdline/host/{process_id}", own)
    return [client.blocking_key_value_get(f"hdline/host/{k}", _WAIT_MS) for k in range(processes)]


def _gpu_count() -> int:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([name for name in visible.split(",") if name.strip() not in ("", "-1")])
    return len(list(Path("/dev").glob("nvidia[0-9]*")))
