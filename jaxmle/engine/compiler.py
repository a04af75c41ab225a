"""What to ask of XLA's CPU compiler. Other backends ignore these options."""

from typing import Any

import jax

from jaxmle.likelihood.likelihood import Likelihood

Options = dict[str, Any]

FEWEST_TUNED = 500  # rows; with fewer, a single fit spends its time compiling, not running
MOST_UNOPTIMISED = 5000  # rows times parameters, for the rarely run search of a hard fit

WIDE: Options = {"xla_cpu_prefer_vector_width": 512}
# XLA vectorises a fused sum over rows, for a fivefold gain, only if it may reorder arithmetic.
# NaN, infinities and division keep their exact meaning. Ill-conditioned problems, which could
# feel the order, are finished by `Programs.thorough`, which is compiled without this.
REORDERED: Options = WIDE | {
    "xla_cpu_enable_fast_math": True,
    "xla_cpu_fast_math_honor_nans": True,
    "xla_cpu_fast_math_honor_infs": True,
    "xla_cpu_fast_math_honor_division": True,
    "xla_cpu_fast_math_honor_functions": True,
    "xla_cpu_enable_fast_min_max": False,
}
# The older code generator compiles in half the time. JAX 0.11 dropped it.
PROMPT: Options = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}


def for_blocks(likelihood: Likelihood) -> Options:
    return REORDERED if likelihood.reorderable else WIDE


def for_one_fit(likelihood: Likelihood) -> Options:
    if likelihood.largest >= FEWEST_TUNED:
        return for_blocks(likelihood)
    return PROMPT | {"xla_backend_optimization_level": 1}


def for_hard_fits(likelihood: Likelihood) -> Options:
    small = likelihood.largest * likelihood.layout.size <= MOST_UNOPTIMISED
    return PROMPT | ({"xla_backend_optimization_level": 0} if small else {})
