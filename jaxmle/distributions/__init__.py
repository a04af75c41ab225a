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
from jaxmle.distributions.multivariate import MultivariateNormal
from jaxmle.distributions.peaks import CrystalBall, Voigt
from jaxmle.distributions.positive import Beta, Exponential, Gamma, LogNormal, Weibull

__all__ = [
    "GEV",
    "Bernoulli",
    "Beta",
    "Binned",
    "Binomial",
    "Cauchy",
    "Censored",
    "CrystalBall",
    "Density",
    "Distribution",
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
    "StudentT",
    "Template",
    "Truncated",
    "Uniform",
    "Voigt",
    "Weibull",
]
