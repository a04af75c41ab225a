"""Maximum-likelihood fits with exact errors, from a log-density written in JAX."""

from jaxmle import distributions
from jaxmle.api import compare, fit, fit_batch, likelihood_ratio, load, log_likelihood
from jaxmle.inference.comparison import Comparison
from jaxmle.inference.contour import Contour
from jaxmle.inference.derived import Derived
from jaxmle.inference.goodness import Goodness
from jaxmle.inference.impacts import Impacts
from jaxmle.inference.limit import Limit
from jaxmle.inference.profile import Profile
from jaxmle.inference.ratio import Ratio
from jaxmle.inference.study import Study
from jaxmle.model.groups import each
from jaxmle.model.terms import constraint, observe, observe_xy
from jaxmle.result import Fit
from jaxmle.solver.status import Status
from jaxmle.warning import FitWarning

__version__ = "0.1.0.dev0"

__all__ = [
    "Comparison",
    "Contour",
    "Derived",
    "Fit",
    "FitWarning",
    "Goodness",
    "Impacts",
    "Limit",
    "Profile",
    "Ratio",
    "Status",
    "Study",
    "compare",
    "constraint",
    "distributions",
    "each",
    "fit",
    "fit_batch",
    "likelihood_ratio",
    "load",
    "log_likelihood",
    "observe",
    "observe_xy",
]
