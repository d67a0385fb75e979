"""Rodas5P, a stiffly accurate Rosenbrock method of order five.

The coefficients are from G. Steinebach, "Construction of Rosenbrock–Wanner method Rodas5P and
numerical benchmarks within the Julia Differential Equations package", BIT 63 (2023).
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, final

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

from hdline.numerics import Scalar, combine, epsilon, ratio


def _table(text: str) -> np.ndarray:
    """Rows end with a semicolon, and are filled to nine columns with zeros."""
    rows = [np.array(row.split(), float) for row in text.split(";")]
    return np.stack([np.pad(row, (0, 9 - len(row))) for row in rows])


_GAMMA = 0.21193756319429014
_ARGUMENTS = _table("""0; 3.0;
    2.849394379747939 0.45842242204463923;
    -6.954028509809101 2.489845061869568 -10.358996098473584;
    2.8029986275628964 0.5072464736228206 -0.3988312541770524 -0.04721187230404641;
    -7.502846399306121 2.561846144803919 -11.627539656261098 -0.18268767659942256
    0.030198172008377946""")
# The last two stages and the solution each add the stage before to the argument before.
*_LAST, _SOLUTION = _ARGUMENTS[5] + np.cumsum(np.eye(9)[5:8], axis=0)
_COUPLINGS = _table("""0; -14.155112264123755;
    -17.97296035885952 -2.859693295451294;
    147.12150275711716 -1.41221402718213 71.68940251302358;
    165.43517024871676 -0.4592823456491126 42.90938336958603 -5.961986721573306;
    24.854864614690072 -3.0009227002832186 47.4931110020768 5.5814197821558125
    -0.6610691825249471;
    30.91273214028599 -3.1208243349937974 77.79954646070892 34.28646028294783
    -19.097331116725623 -28.087943162872662;
    37.80277123390563 -3.2571969029072276 112.26918849496327 66.9347231244047
    -40.06618937091002 -54.66780262877968 -9.48861652309627""")
_NODES, _TIME_SLOPES = _table("""
    0 0.6358126895828704 0.4095798393397535 0.9769306725060716 0.4288403609558664 1 1 1;
    0.21193756319429014 -0.42387512638858027 -0.3384627126235924 1.8046452872882734
    2.325825639765069""")
_DENSE = _table("""
    25.948786856663858 -2.5579724845846235 10.433815404888879 -2.3679251022685204
    0.524948541321073 1.1241088310450404 0.4272876194431874 -0.17202221070155493;
    -9.91568850695171 -0.9689944594115154 3.0438037242978453 -24.495224566215796
    20.176138334709044 15.98066361424651 -6.789040303419874 -6.710236069923372;
    11.419903575922262 2.8879645146136994 72.92137995996029 80.12511834622643
    -52.072871366152654 -59.78993625266729 -0.15582684282751913 4.883087185713722""")

_POWERS = np.vstack([_SOLUTION, -_DENSE]) + np.vstack([_DENSE, np.zeros(9)])
"""Row p combines the stages into the dense output's coefficient of θ^(p+1)."""

# Where the system is stiff, both embedded solutions are right at the end of a step of any length,
# while the dense output between is not. A ninth stage measures its defect at this fraction.
_PROBE = 0.4
_STAGES = (
    np.vstack([_ARGUMENTS, *_LAST, _PROBE ** np.arange(1, 5) @ _POWERS]),
    np.vstack([_COUPLINGS, -(np.arange(1, 5) * _PROBE ** np.arange(4)) @ _POWERS]),
    np.append(_NODES[:8], _PROBE),
    _TIME_SLOPES,
)


@final
class _DenseOutput(diffrax.AbstractLocalInterpolation):
    t0: Scalar  # pyright: ignore[reportIncompatibleVariableOverride]
    t1: Scalar  # pyright: ignore[reportIncompatibleVariableOverride]
    y0: Any
    stages: Any

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> Any:
        if t1 is not None:
            return jax.tree.map(jnp.subtract, self.evaluate(t1), self.evaluate(t0))
        # Under `vmap` a member is also read when another saves. An overflow then spoils gradients.
        theta = jnp.clip(ratio(t0 - self.t0, self.t1 - self.t0), -1, 2)
        weights = functools.reduce(
            lambda total, row: theta * (total + row), _POWERS[::-1].astype(theta.dtype), 0
        )
        return _advanced(self.y0, weights, self.stages)


def _advanced(y0: Any, weights: Any, stages: Any) -> Any:
    return jax.tree.map(lambda start, each: start + combine(weights, each), y0, stages)


@final
class Rodas(diffrax.AbstractAdaptiveSolver):
    """For `args` whose `linearise(t, y)` gives a `Jacobian` and ∂f/∂t.

    A step gives two error estimates, stacked: at its end, and inside it.
    """

    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Callable[..., _DenseOutput]] = _DenseOutput

    def order(self, terms: Any) -> int:
        return 5

    def error_order(self, terms: Any) -> int:
        return 5

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> None:
        return None

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: None, made_jump: Any
    ) -> tuple[Any, Any, dict[str, Any], None, diffrax.RESULTS]:
        h = t1 - t0
        # A schedule such as √t has no finite slope at zero itself.
        jacobian, in_time = args.linearise(jnp.where(t0 == 0, epsilon() ** 0.5 * h, t0), y0)
        solve = jacobian.resolvent(_GAMMA * h)

        def stage(stages: Any, row: tuple[Any, ...]) -> tuple[Any, None]:
            i, argument, coupling, node, time_slope = row

            def right_side(slope: Any, drift: Any, each: Any) -> Any:
                return _GAMMA * (h * (slope + h * time_slope * drift) + combine(coupling, each))

            # No stage may see the far side of a jump at the step's end.
            t = (1 - node) * t0 + node * (1 - epsilon()) * t1
            slopes = terms.vf(t, _advanced(y0, argument, stages), args)
            increment = solve(jax.tree.map(right_side, slopes, in_time, stages))
            put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=i, axis=0)
            return jax.tree.map(put, stages, increment), None

        rows = (jnp.arange(9, dtype=jnp.uint32), *(jnp.asarray(table, float) for table in _STAGES))
        stages, _ = jax.lax.scan(stage, jax.tree.map(lambda x: jnp.zeros((9, *x.shape)), y0), rows)
        y1 = _advanced(y0, jnp.asarray(_SOLUTION, float), stages)
        errors = jax.tree.map(lambda each: each[7:], stages)
        return y1, errors, {"y0": y0, "stages": stages}, None, diffrax.RESULTS.successful
