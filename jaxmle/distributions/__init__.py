"""Probability distributions for `jaxmle.observe`, safe to differentiate twice."""

from jaxmle.distributions.base import Distribution
from jaxmle.distributions.continuous import Normal
from jaxmle.distributions.discrete import Poisson

__all__ = ["Distribution", "Normal", "Poisson"]
