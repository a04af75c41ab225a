"""Latent variables need four derivatives, which some families take from formulas of their own."""

import jax
import mpmath
import pytest

from jaxmle.distributions import Beta, NegativeBinomial


def negative_binomial(mean, k, n=3):
    gammas = mpmath.loggamma(n + k) - mpmath.loggamma(k) - mpmath.loggamma(n + 1)
    return gammas + n * mpmath.log(mean / (mean + k)) + k * mpmath.log(k / (mean + k))


def beta(a, b, x=0.25):
    return (a - 1) * mpmath.log(x) + (b - 1) * mpmath.log(1 - x) - mpmath.log(mpmath.beta(a, b))


@pytest.mark.parametrize("order", [(4, 0), (2, 2)])
@pytest.mark.parametrize(
    ("family", "x", "exact"), [(NegativeBinomial, 3, negative_binomial), (Beta, 0.25, beta)]
)
def test_fourth_derivatives(family, x, exact, order):
    def derivative(a, b):
        return family(a, b).log_prob(x)

    for position in [0] * order[0] + [1] * order[1]:
        derivative = jax.grad(derivative, position)
    with jax.enable_x64(), mpmath.workdps(40):
        for point in (2.5, 0.7), (14.0, 30.0):
            expected = float(mpmath.diff(exact, point, order))
            assert jax.jit(derivative)(*point) == pytest.approx(expected, rel=1e-9, abs=0)
