"""Print the tables of docs/performance.md."""

import argparse
import secrets

import jax
import numpy as np

jax.config.update("jax_enable_x64", True)

from benchmarks import commands, engines, growth, headline, optimisers, real_start, verbs  # noqa: E402

PARTS = {
    part.__name__: part
    for part in (
        *(engines.predict, engines.precision, engines.simulate, engines.rows),
        *(verbs.tune, verbs.sweep, verbs.data, verbs.catalogue),
        *(optimisers.optimisers, real_start.real_start),
        *(growth.growth, commands.command, headline.headline),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all if none")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="fresh if none")
    options = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, seed {options.seed}")
    for name in options.parts or PARTS:
        PARTS[name](np.random.default_rng(options.seed))
        jax.clear_caches()
