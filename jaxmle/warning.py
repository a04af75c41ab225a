"""The one warning that jaxmle emits."""

import inspect
import os
import warnings

_PACKAGE = os.path.dirname(__file__) + os.sep


class FitWarning(UserWarning):
    """A result that should not be used as it stands. The text says why, and what to try.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=jm.FitWarning):
        ...     jm.fit(lambda a, b: -((a + b) ** 2), {}, {"a": 1, "b": 1})
        Traceback (most recent call last):
        jaxmle.warning.FitWarning: NOT_IDENTIFIED: ...
    """


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the package the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)
