"""One answer on every path: the same values, errors, statuses, intervals and refusals.

All of it runs under JAX's strict rules of promotion.
"""

import functools
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose

import jaxmle as jm
from jaxmle import Status
from jaxmle.distributions import Normal
from jaxmle.engine import compile as policy
from jaxmle.engine import placement

RNG = np.random.default_rng(0)
T, GROUP = np.arange(21.0), np.arange(21) % 3
NOISE = RNG.normal(0, 0.5, 21)


class Case(NamedTuple):
    status: Status | None  # None for bad input, which a plain fit refuses
    columns: dict
    start: dict


class Model(NamedTuple):
    """The first case is an ordinary one."""

    function: object
    cases: dict
    interval_of: str
    bounds: dict | None = None


def line(t, y, a, b):
    return jm.observe(y, Normal(a + b * t, 0.5))


def logistic(group, hit, beta):
    eta = beta[group]
    return hit * eta - jnp.logaddexp(0.0, eta)


def line_case(status, t=T, y=1 + 0.3 * T + NOISE, b=1.0):
    return Case(status, {"t": t, "y": y}, {"a": 0.0, "b": b})


def logistic_case(status, group=GROUP, hit=1.0 * (T % 4 == 0), times=1 + T % 2):
    return Case(status, {"group": group, "hit": hit, "frequencies": times}, {"beta": np.zeros(3)})


def sample_case(status, x, weights):
    return Case(status, {"x": x, "weights": weights}, {"loc": 0.5, "scale": 2.0})


MODELS = {
    "line": Model(
        line,
        {
            "ordinary": line_case(Status.CONVERGED),
            "on a bound": line_case(Status.AT_BOUND, y=1 - 0.3 * T + NOISE),
            "unix time": line_case(Status.CONVERGED, t=1.7e9 + T),
            "ridge": line_case(Status.NOT_IDENTIFIED, t=1 + 0 * T, y=3 + NOISE),
            "missing value": line_case(None, y=np.where(T == 3, np.nan, T)),
            "start outside": line_case(None, b=-1.0),
        },
        "b",
        {"b": (0.0, None)},
    ),
    "groups": Model(
        logistic,
        {
            "ordinary": logistic_case(Status.CONVERGED),
            "separation": logistic_case(Status.NO_MAXIMUM, hit=1.0 * ((T % 4 == 0) | (GROUP == 2))),
            "labels from 1": logistic_case(None, group=GROUP + 1),
            "negative frequency": logistic_case(None, times=np.where(T == 5, -1.0, 2.0)),
        },
        "beta[0]",
    ),
    "weighted": Model(
        lambda x, loc, scale: stats.norm.logpdf(x, loc, scale),
        {
            "ordinary": sample_case(Status.CONVERGED, NOISE, RNG.uniform(50, 200, 21)),
            "no weight": sample_case(None, NOISE, 0 * T),
        },
        "scale",
    ),
    "kink": Model(
        lambda x, loc: stats.laplace.logpdf(x, loc),
        {"median": Case(Status.NOT_SMOOTH, {"x": NOISE}, {"loc": 1.0})},
        "loc",
    ),
}


def call(fit, model, columns, start, **options):
    factors = {name: columns[name] for name in ("weights", "frequencies") if name in columns}
    return fit(model.function, columns, start, bounds=model.bounds, **factors, **options)


def numbers(fit, model):
    values, errors = (jax.tree.leaves(tree) for tree in (fit.values, fit.errors))
    return fit.status, values, errors, fit.loglik, fit.interval(model.interval_of)


def unstacked(found, count):
    return [jax.tree.map(lambda a, i=i: np.asarray(a)[i], found) for i in range(count)]


def stacked(model):
    cases = [case[1:] for case in model.cases.values()]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *cases)


def one_by_one(model, fit):
    def outcome(case):
        try:
            return numbers(fit(case), model)
        except ValueError:
            return None

    return list(map(outcome, model.cases.values()))


def plain(model, **options):
    return one_by_one(model, lambda case: call(jm.fit, model, *case[1:], **options))


def refit(model):
    def fit(case):
        factors = {name: array for name, array in case.columns.items() if name not in data_names}
        first = call(jm.fit, model, ordinary.columns, ordinary.start)
        if any(
            not np.array_equal(array, ordinary.columns[name]) for name, array in factors.items()
        ):
            return call(jm.fit, model, *case[1:])  # a refit keeps its weights and frequencies
        return first.refit({name: case.columns[name] for name in data_names}, case.start)

    ordinary = next(iter(model.cases.values()))
    data_names = ordinary.columns.keys() - {"weights", "frequencies"}
    return one_by_one(model, fit)


def batch(model, convert=np.asarray, **options):
    columns, start = stacked(model)
    with jax.enable_x64():
        columns = {name: jm.each(convert(array)) for name, array in columns.items()}
    fits = call(jm.fit_batch, model, columns, jax.tree.map(jm.each, start), **options)
    return unstacked(numbers(fits, model), len(fits))


def ragged(model):
    """One more fit, with fewer rows, makes the batch ragged."""
    columns, start = stacked(model)
    columns = {name: jm.each([*rows, rows[0][:13]]) for name, rows in columns.items()}
    start = {name: jm.each(np.concatenate([rows, rows[:1]])) for name, rows in start.items()}
    return unstacked(numbers(call(jm.fit_batch, model, columns, start), model), len(model.cases))


def traced(model):
    return lambda columns, start: numbers(call(jm.fit, model, columns, start), model)


def jit(model):
    function = jax.jit(traced(model), compiler_options=policy.UNOPTIMISED)
    with jax.enable_x64():
        return [jax.device_get(function(*case[1:])) for case in model.cases.values()]


def vmap(model):
    function = jax.jit(jax.vmap(traced(model)), compiler_options=policy.UNOPTIMISED)
    with jax.enable_x64():
        return unstacked(function(*stacked(model)), len(model.cases))


def hot(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "HOT_SECONDS", -1)
        return plain(model)


def accelerator(model):
    """The code for a GPU, on whatever device there is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(placement, "is_cpu", lambda devices: False)
        return batch(model, jnp.asarray)


PATHS = {
    "refit": refit,
    "batch": batch,
    "ragged": ragged,
    "jit": jit,
    "vmap": vmap,
    "rows on devices": functools.partial(plain, devices=1),
    "fits on devices": functools.partial(batch, devices=1),
    "accelerator": accelerator,
    "hot": hot,
}


@pytest.fixture(autouse=True)
def strict_promotion():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        warnings.catch_warnings(action="ignore", category=jm.FitWarning),
    ):
        yield


@functools.cache
def reference(name):
    return plain(MODELS[name])


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", MODELS)
def test_every_path_gives_the_plain_answer(name, path):
    cases, expectations = MODELS[name].cases, reference(name)
    for label, expected, found in zip(cases, expectations, PATHS[path](MODELS[name]), strict=True):
        status = cases[label].status
        if status is None:
            assert expected is None, label
            assert found is None or found[0] == Status.NOT_FINITE, label
            continue
        assert expected[0] == found[0] == status, label
        values, errors, loglik, ends = (
            [np.hstack(part) if np.ndim(part) else part for part in pair]
            for pair in zip(found[1:], expected[1:], strict=True)
        )
        if status not in (Status.NOT_IDENTIFIED, Status.NO_MAXIMUM):
            scale = np.nan_to_num(errors[1], nan=1)
            assert_allclose(values[0] / scale, values[1] / scale, atol=1e-5, rtol=0, err_msg=label)
        assert_allclose(*errors, rtol=1e-5, err_msg=label)
        assert_allclose(*loglik, atol=1e-5, err_msg=label)
        assert_allclose(*ends, rtol=1e-4, err_msg=label)
