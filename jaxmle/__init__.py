"""Maximum-likelihood fits with exact errors, from a log-density written in JAX."""

from jaxmle import distributions
from jaxmle.api import fit, fit_batch, log_likelihood
from jaxmle.inference.contour import Contour
from jaxmle.inference.profile import Profile
from jaxmle.likelihood.columns import each
from jaxmle.likelihood.terms import observe
from jaxmle.result import Fit
from jaxmle.solver.status import Status
from jaxmle.warning import FitWarning

__version__ = "0.1.0.dev0"

__all__ = [
    "Contour",
    "Fit",
    "FitWarning",
    "Profile",
    "Status",
    "distributions",
    "each",
    "fit",
    "fit_batch",
    "log_likelihood",
    "observe",
]
