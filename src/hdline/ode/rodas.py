"""Rodas5P, a stiffly accurate Rosenbrock method of order five.

The coefficients are from G. Steinebach, "Construction of Rosenbrock–Wanner method Rodas5P and
numerical benchmarks within the Julia Differential Equations package", BIT 63 (2023).
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, final

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from hdline.ode.jacobian import Linearised
from hdline.support.numerics import Scalar, combine, epsilon, ratio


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
# The inputs of the last two stages, and the solution, are each the last input plus the last stage.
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
        # Under `vmap` this may be read far outside the step, where overflow gives NaN gradients.
        theta = jnp.clip(ratio(t0 - self.t0, self.t1 - self.t0), -1, 2)
        weights: Any = functools.reduce(
            lambda total, row: theta * (total + row), _POWERS[::-1].astype(theta.dtype), 0
        )
        return jax.tree.map(jnp.add, self.y0, _combined(weights, self.stages))


class _Stages(NamedTuple):
    """Each stage's change in y, and with a lag also in u."""

    y: PyTree[Array]
    u: PyTree[Array] | None


def _combined(weights: Array, stages: PyTree[Array]) -> PyTree[Array]:
    return jax.tree.map(functools.partial(combine, weights), stages)


@final
class Rodas(diffrax.AbstractAdaptiveSolver):
    """Solves y′ = f(t, y), given a function that can `linearise` f.

    With a `lag` τ it solves (y + τf)′ = f instead. The trapezoid rule on that equation, with a
    step of 2τ, gives exactly y ← y + 2τf. So its solution passes through those discrete steps to
    second order, and is stable just where they are. Rodas takes it as a differential-algebraic
    system in y and u = y + τf, which needs no further derivative of f.

    A step gives two error estimates, stacked: at its end, and inside it.
    """

    linearise: Callable[[Any, Any, Any], Linearised] = eqx.field(static=True)
    lag: Scalar | None = None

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
        h, lag = t1 - t0, self.lag
        # A schedule such as √t has no finite slope at zero itself.
        start = jnp.where(t0 == 0, epsilon() ** 0.5 * h, t0)
        initial, jacobian, in_time = self.linearise(start, y0, args)
        if lag is not None:  # The stages below divide by γh − τ, so keep it away from zero.
            lag = jnp.where(jnp.abs(_GAMMA * h - lag) < 0.01 * lag, 0.98 * lag, lag)
        reach = _GAMMA * h if lag is None else _GAMMA * h - lag
        solve = jacobian.resolvent(reach)

        def stage(stages: _Stages, row: tuple[Array, ...]) -> tuple[_Stages, None]:
            i, argument, coupling, node, time_slope = row
            put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=i, axis=0)
            # No stage may see the far side of a jump at the step's end.
            t = (1 - node) * t0 + node * (1 - epsilon()) * t1
            moved = _combined(argument, stages.y)
            slopes = terms.vf(t, jax.tree.map(jnp.add, y0, moved), args)
            slopes = jax.tree.map(lambda f, f_t: f + h * time_slope * f_t, slopes, in_time)
            earlier = _combined(coupling, stages.y if lag is None else stages.u)
            forced = jax.tree.map(lambda f, earlier: _GAMMA * (h * f + earlier), slopes, earlier)
            if lag is None:
                return _Stages(jax.tree.map(put, stages.y, solve(forced)), None), None

            # This stage's changes Y and U obey U = forced + γh·JY and U = gap + Y + τ·JY.
            parts = slopes, initial, moved, _combined(argument, stages.u)
            gap = jax.tree.map(lambda f, f0, y, u: lag * (f - f0) + (y - u), *parts)
            right_side = jax.tree.map(jnp.subtract, forced, gap)
            in_y = solve(right_side)
            in_u = jax.tree.map(
                lambda g, y, r: g + y + lag / reach * (y - r), gap, in_y, right_side
            )
            return jax.tree.map(put, stages, _Stages(in_y, in_u)), None

        rows = (jnp.arange(9, dtype=jnp.uint32), *(jnp.asarray(table, float) for table in _STAGES))
        zeros = jax.tree.map(lambda x: jnp.zeros((9, *x.shape)), y0)
        (stages, _), _ = jax.lax.scan(stage, _Stages(zeros, None if lag is None else zeros), rows)
        y1 = jax.tree.map(jnp.add, y0, _combined(jnp.asarray(_SOLUTION, float), stages))
        errors = jax.tree.map(lambda each: each[7:], stages)
        return y1, errors, {"y0": y0, "stages": stages}, None, diffrax.RESULTS.successful
