"""What does it cost not to know the best schedule?

Tunes four rules for the same budget on a power-law problem, and confirms each with real SGD.

    python examples/price_of_adaptivity.py [PICTURE]
"""

import sys

import jax
import numpy as np

import hdline as hd

jax.config.update("jax_enable_x64", True)

HORIZON = 200.0
problem = hd.problems.power_law(0.2, 0.5, d=500, noise_std=0.3)
times = np.geomspace(0.1, HORIZON, 100)
rules = {
    "free-form": hd.schedules.FreeForm.flat(HORIZON, knots=24),
    "cosine": hd.schedules.Cosine(peak=1.0, duration=HORIZON),
    "AdaGrad-Norm": hd.AdaGradNorm(b=1.0, eta=1.0),
    "constant": hd.Constant(1.0),
}

axes, finals = hd.plot.panels(2), {}
print(f"{'rule':<14}{'excess risk':>12}{'price':>8}   real SGD")
for name, rule in rules.items():
    best = hd.tune(problem, rule, HORIZON).rule
    curve = hd.predict(problem, best, times)
    runs = hd.simulate(problem, best, times, key=jax.random.key(0), runs=30)
    figure = hd.plot.curves(
        curve, runs, axes=axes, quantities=("excess_risk", "step_size"), label=name
    )

    finals[name], real = curve.excess_risk[-1], runs.excess_risk[:, -1]
    price, error = finals[name] / finals["free-form"], real.std(ddof=1) / np.sqrt(len(real))
    print(f"{name:<14}{finals[name]:>12.3e}{price:>7.2f}×   {real.mean():.3e} ± {error:.0e}")

axes[1].set_ylim(bottom=0.02)
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "price_of_adaptivity.png")
