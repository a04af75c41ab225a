"""Probability distributions for `jaxmle.observe`, safe to differentiate twice."""

from jaxmle.distributions.base import Distribution
from jaxmle.distributions.combinators import Censored, Extended, Mixture, Truncated
from jaxmle.distributions.continuous import Cauchy, Laplace, Logistic, Normal, StudentT, Uniform
from jaxmle.distributions.density import Density
from jaxmle.distributions.discrete import (
    Bernoulli,
    Binomial,
    Multinomial,
    NegativeBinomial,
    Poisson,
)
from jaxmle.distributions.extremes import GEV, GeneralizedPareto
from jaxmle.distributions.foreign import Foreign
from jaxmle.distributions.histograms import Binned, Template
from jaxmle.distributions.multivariate import MultivariateNormal, Product
from jaxmle.distributions.peaks import CrystalBall, DoubleCrystalBall, Voigt
from jaxmle.distributions.polynomial import Bernstein
from jaxmle.distributions.positive import Beta, Exponential, Gamma, LogNormal, Weibull
from jaxmle.distributions.zeros import ZeroInflated

__all__ = [
    "GEV",
    "Bernoulli",
    "Bernstein",
    "Beta",
    "Binned",
    "Binomial",
    "Cauchy",
    "Censored",
    "CrystalBall",
    "Density",
    "Distribution",
    "DoubleCrystalBall",
    "Exponential",
    "Extended",
    "Foreign",
    "Gamma",
    "GeneralizedPareto",
    "Laplace",
    "LogNormal",
    "Logistic",
    "Mixture",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "Product",
    "StudentT",
    "Template",
    "Truncated",
    "Uniform",
    "Voigt",
    "Weibull",
    "ZeroInflated",
]
