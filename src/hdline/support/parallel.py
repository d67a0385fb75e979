"""Use every core and every local device."""

import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import Any

import equinox as eqx
import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hdline.support.cores import usable_cores
from hdline.support.kernels import on_cpu

_CALL_SECONDS = 0.2
_SPLIT = PartitionSpec("devices")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices over which to split a leading axis. Fewer than two means JAX's default."""

    members: tuple[Any, ...] = ()

    @classmethod
    def local(cls) -> Devices:
        return cls(tuple(jax.local_devices()))

    @property
    def count(self) -> int:
        return max(len(self.members), 1)

    @property
    def mesh(self) -> Mesh:
        return Mesh(self.members, "devices")

    def first(self, count: int) -> Devices:
        return Devices(self.members[:count])

    def share_out(self, tree: Any) -> Any:
        return jax.device_put(tree, NamedSharding(self.mesh, _SPLIT)) if self.count > 1 else tree


def over_devices(function: Callable[..., Any], devices: Devices, shared: Any, *split: Any) -> Any:
    """`function(shared, *split)`, with each device taking its part of the leading axes."""
    if devices.count == 1:
        return function(shared, *split)
    arrays, static = eqx.partition(shared, eqx.is_array)
    return jax.shard_map(
        lambda arrays, *split: function(eqx.combine(arrays, static), *split),
        mesh=devices.mesh,
        in_specs=(PartitionSpec(), *[_SPLIT] * len(split)),
        out_specs=_SPLIT,
        check_vma=False,
    )(arrays, *split)


def paced(amount: float, began: float) -> float:
    """How much work fits in the next call, given an `amount` that took since `began`.

    Calls are kept short, so that progress shows and Ctrl-C is heard.
    """
    return amount * min(_CALL_SECONDS / (time.perf_counter() - began), 64)


def threads_for(devices: Devices) -> int:
    """How many calls at once keep the machine busy. On a CPU, a device is one core's worth."""
    if not on_cpu():
        return 1
    return max(usable_cores() // devices.count, 1)


def concurrently(
    function: Callable[[Any], Any], items: Iterable[Any], threads: int, cancelled: threading.Event
) -> Generator[Any]:
    """Each item's result as it comes, reading only a little ahead in `items`.

    If the caller stops early, as on Ctrl-C, `cancelled` tells the calls in progress.
    """
    if threads == 1:
        yield from map(function, items)
        return
    # JAX's context managers are local to a thread, so workers must enter them again.
    x64, device = jax.enable_x64.value, jax.default_device.value

    def call(item: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(device):
            return function(item)

    pool, items, running = ThreadPoolExecutor(threads), iter(items), set()
    try:
        while True:
            more = itertools.islice(items, threads + 1 - len(running))
            running |= {pool.submit(call, item) for item in more}
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in done)
    except KeyboardInterrupt, GeneratorExit:
        cancelled.set()
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
