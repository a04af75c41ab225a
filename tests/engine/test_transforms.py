"""A fit, and W itself, under JAX's transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle as jm
from jaxmle.demo import CCN_DATA, ccn

X = np.array([1.0, 2.0, 4.0, 9.0])


def normal_fit(x):
    return jm.fit(norm.logpdf, {"x": x}, {"loc": 0, "scale": 1})


def test_fit_crosses_jit_and_vmap_with_a_status_each():
    with jax.enable_x64():
        fits = jax.jit(jax.vmap(normal_fit))(jnp.array([X, X * np.nan, 2 * X]))
    assert fits.status.tolist() == [0, jm.Status.NOT_FINITE, 0]
    assert_allclose(np.asarray(fits.values["scale"])[::2], [X.std(), 2 * X.std()], rtol=1e-12)
    assert "Converged" in fits[0].message


def test_derivatives_of_values_errors_and_w():
    def summary(x):
        fit = normal_fit(x)
        return jnp.stack([fit.values["scale"], fit.errors["loc"], fit.loglik])

    def closed_form(x):
        return jnp.stack([x.std(), x.std() / 2, norm.logpdf(x, x.mean(), x.std()).sum()])

    with jax.enable_x64():
        assert_allclose(jax.jacrev(summary)(X), jax.jacrev(closed_form)(X), atol=1e-10)


def test_a_fit_that_is_not_ok_has_its_status_under_grad_alone():
    def model(x, a, b):
        return norm.logpdf(x, a + b)

    def loglik(x):
        fit = jm.fit(model, {"x": x}, {"a": 0.0, "b": 0.0})
        assert repr(fit).startswith("A traced fit")
        with pytest.raises(TypeError, match="no message"):
            _ = fit.message
        return fit.loglik, fit

    with jax.enable_x64():
        slopes, fit = jax.grad(loglik, has_aux=True)(jnp.asarray(X))
    assert fit.status is jm.Status.NOT_IDENTIFIED
    assert "not identified" in fit.message
    assert_allclose(slopes, np.mean(X) - X, atol=1e-8)


def test_follows_the_callers_float32():
    fit = jax.jit(normal_fit)(X)
    assert fit.ok
    assert fit.values["loc"].dtype == np.float32
    assert_allclose([fit.values["loc"], fit.errors["loc"]], [4, X.std() / 2], rtol=1e-3)

    unresolved = jax.jit(normal_fit)(X + 3e7)
    assert not unresolved.ok
    assert "enable x64" in unresolved.message


def test_log_likelihood(ccn_fit):
    w = jm.log_likelihood(ccn, CCN_DATA)
    assert w(ccn_fit.values) == pytest.approx(ccn_fit.loglik, abs=1e-12)
    assert jax.jit(w)({"C": 100.0, "k": 1.0}).dtype == np.float32
    with jax.enable_x64():
        hessian = jax.hessian(lambda p: w({"C": p[0], "k": p[1]}))(
            np.array([*ccn_fit.values.values()])
        )
    assert_allclose(hessian, ccn_fit.hessian, rtol=1e-8)
    with pytest.raises(ValueError, match="'k' is not in"):
        w({"C": 1})
