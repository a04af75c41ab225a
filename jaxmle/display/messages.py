"""What happened to a fit, to which parameter, and what to try."""

from collections.abc import Iterable

import numpy as np

from jaxmle.display.report import Report

MOST_NAMED = 8


def message(report: Report) -> str:
    text = (_unexamined if report.cause == "UNEXAMINED" else _WRITERS[report.status])(report)
    if report.status not in ("CONVERGED", "AT_BOUND") and report.values.dtype == np.float32:
        text += (
            " This fit ran in float32, which may be the cause: enable x64 with "
            "jax.config.update('jax_enable_x64', True), or drop dtype='float32'."
        )
    return text


def _converged(report: Report) -> str:
    if not report.names:
        return "Every parameter is fixed, so W was only evaluated."
    return f"Converged to a maximum in {steps_of(report)}."


def _at_bound(report: Report) -> str:
    held = np.flatnonzero(report.at_bound)
    places = (
        f"{report.names[i]} is on its {'upper' if report.nearer_upper[i] else 'lower'} bound, "
        f"{report.values[i]:g}"
        for i in held
    )
    others = " The other errors are conditional on that." if len(held) < len(report.names) else ""
    return (
        f"The maximum is on a bound: {_listed(places)}, where an error has no meaning.{others} "
        f"For a one-sided limit, use interval({report.names[held[0]]!r})."
    )


def _not_smooth(report: Report) -> str:
    shape = "ends at an edge" if report.cause == "EDGE" else "has a kink or a flat top"
    return (
        f"W {shape} in {_culprits(report)}, so its curvature gives no error there. The value is "
        "the highest point found; for the uncertainty, use "
        f"interval({report.names[_involved(report)[0]]!r})."
        + (
            " If the edge is only the end of a parameter's range, give it in `bounds`."
            if report.cause == "EDGE"
            else ""
        )
    )


def _not_identified(report: Report) -> str:
    involved = _involved(report)
    names = _culprits(report)
    bound = _listed(report.names[i] for i in np.flatnonzero(report.at_bound))
    context = f" while {bound} is on its bound" if bound else ""
    if len(involved) == 1:
        return (
            f"{names} is not identified: it has no effect on W at "
            f"{report.values[involved[0]]:g}{context}. Fix it, remove it from the model, or start "
            "it where it matters, which restart() may find."
        )
    steps = report.direction[involved] / report.direction[involved[0]]
    move = _listed(
        f"{report.names[i]} by {step:+.3g}" for i, step in zip(involved, steps, strict=True)
    )
    return (
        f"{names} are not identified{context}: only a combination of them matters. W stays flat "
        f"along a change of {move}. Fix or remove one of them, or fit the combination itself. "
        "If the start was poor, restart() may find a place where they matter."
    )


def _no_maximum(report: Report) -> str:
    involved = _involved(report)
    if report.cause == "POLE":
        moves = _listed(
            f"{report.names[i]} {'rises' if report.direction[i] > 0 else 'falls'} (now "
            f"{report.values[i]:.6g})"
            for i in involved
        )
        return (
            f"No maximum was found: W grows without limit as {moves}. Keep the fit away from there "
            "with `bounds`. To look for a proper maximum, start nearer to it or call restart()."
        )
    moves = _listed(
        f"{report.names[i]} → {'+' if report.direction[i] > 0 else '-'}∞" for i in involved
    )
    return (
        f"No maximum was found: W never falls as {moves}, so those values only show where the "
        "search stopped. If the data do not limit the model on that side, as with perfect "
        "separation or a component that is absent, add `bounds` or a constraint, or simplify the "
        "model. If the start was poor, there may be a maximum elsewhere: call restart()."
    )


def _not_finite(report: Report) -> str:
    if report.cause == "DERIVATIVE":
        return (
            "W is finite, but its gradient or curvature is NaN or infinite for "
            f"{' '.join([_culprits(report) + '.', *report.notes]).strip()} The usual causes are "
            "sqrt, log or a power of zero, or a NaN in the unused branch of jnp.where. Make the "
            "argument safe before the call, as in jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, "
            "1)), 0)."
        )
    if report.cause == "BOUNDS":
        return (
            "This fit's start is outside its bounds, or its lower bound is not below its upper "
            "one. Start inside them; to hold a parameter, put it in `fixed`."
        )
    return (
        "W is NaN or infinite at the start. Check this fit's data for missing or impossible "
        "values, and its start."
    )


def _stalled(report: Report) -> str:
    if report.cause == "INTEGRAL":
        return (
            "The normalising integral of a Density is not accurate at these values: a finer rule "
            "gives another result, as with a peak far narrower than the range. Narrow the range, "
            "or give Density(..., points=[...]) with places on and around the peak."
        )
    if report.cause == "NEGATIVE":
        return (
            "At these values the model's density is negative somewhere in its range, so W is no "
            "log-likelihood. Keep the yields, weights or coefficients positive with `bounds`."
        )
    if report.cause == "ASYMMETRIC":
        return (
            "A covariance matrix in the model is not symmetric. To fit one, build it from its "
            "Cholesky factor L, as L @ L.T."
        )
    if report.cause == "PRECISION":
        return (
            f"The error of {_culprits(report)} is too small for {report.values.dtype} to resolve. "
            "If the model fits the data exactly, fix its noise level; otherwise subtract the "
            "large offset from the data."
        )
    return (
        f"Stalled after {steps_of(report)}: no step raises W, yet this is not a maximum in "
        f"{_culprits(report)}. Try another start or restart(), and check the model for jumps, "
        "noise or a wrong custom derivative."
    )


def _max_steps(report: Report) -> str:
    return (
        f"Stopped after {steps_of(report)}, while still moving in {_culprits(report)}. "
        "Raise `max_steps`, call refit() to go on, or start nearer."
    )


def _unexamined(report: Report) -> str:
    return (
        f"No maximum was found in {steps_of(report)}, and the fit was saved without a diagnosis, "
        f"unsettled in {_culprits(report)}. Call attach() and refit() for one."
    )


def _involved(report: Report) -> np.ndarray:
    involved = np.flatnonzero(report.direction)
    return involved if len(involved) else np.arange(len(report.names))


def _culprits(report: Report) -> str:
    return _listed(report.names[i] for i in _involved(report))


def steps_of(report: Report) -> str:
    return f"{report.steps} step{'' if report.steps == 1 else 's'}"


def _listed(items: Iterable[str]) -> str:
    parts = list(items)
    if len(parts) > MOST_NAMED:
        parts[MOST_NAMED - 1 :] = [f"{len(parts) - MOST_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


_WRITERS = {
    "CONVERGED": _converged,
    "AT_BOUND": _at_bound,
    "NOT_SMOOTH": _not_smooth,
    "NOT_IDENTIFIED": _not_identified,
    "NO_MAXIMUM": _no_maximum,
    "NOT_FINITE": _not_finite,
    "STALLED": _stalled,
    "MAX_STEPS": _max_steps,
}
