"""Round a value to its error."""

import math


def with_error(value: float, error: float) -> str:
    """Two digits of the error, and the value to the same place: `197 ± 22`, `(2.000 ±
    0.013)e+11`.
    """
    if not (math.isfinite(value) and 0 < error < math.inf):
        return f"{value:.6g} ± {error:g}"
    place = _exponent(error, 2) - 1
    largest = max(_exponent(value, 15), place + 1) if value else place + 1
    if largest >= -3 and place <= 2:
        return f"{_fixed(value, place)} ± {_fixed(error, place)}"
    unit = 10.0**largest
    return (
        f"({_fixed(value / unit, place - largest)} ± "
        f"{_fixed(error / unit, place - largest)})e{largest:+03d}"
    )


def _exponent(number: float, digits: int) -> int:
    """The power of ten of the leading digit, after rounding to so many digits."""
    return int(f"{number:.{digits - 1}e}".partition("e")[2])


def _fixed(number: float, place: int) -> str:
    # Adding zero turns -0.0 into 0.0.
    return f"{round(float(number), -place) + 0.0:.{max(-place, 0)}f}"
