"""The law of one sample, which is all that a loss needs to know of training."""

from typing import NamedTuple

from hdline.support.numerics import Scalar


class Gaussian(NamedTuple):
    """The law of one sample, as a loss sees it.

    The target s = ⟨a, X*⟩ and the error e = ⟨a, X − cX*⟩ are jointly normal with covariance
    [[ee, es], [es, ss]], so the model's output is x = c·s + e. The noise is independent of both.
    `optimum` is c, which is 1 unless the loss says otherwise.
    """

    ee: Scalar
    es: Scalar
    ss: Scalar
    noise_std: Scalar
    optimum: Scalar

    def against_label(self) -> tuple[Scalar, Scalar, Scalar]:
        """The covariance entries δδ, δy and yy of the noisy target y = s + ε and δ = x − y."""
        offset, noise = self.optimum - 1, self.noise_std**2
        gap = self.ee + 2 * offset * self.es + offset**2 * self.ss + noise
        return gap, self.es + offset * self.ss - noise, self.ss + noise
