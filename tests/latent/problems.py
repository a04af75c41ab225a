"""The reference problems as models, each with a plain start and the reference's names."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.special import gammaln

import jaxmle as jm
from jaxmle.distributions import Binomial, MultivariateNormal, Normal, Poisson


class Case(NamedTuple):
    model: object
    start: dict
    latent: list
    modes: dict  # from the reference's name to a function of the values or the errors


def cbpp(herd, incidence, size, period, b0, b, sd, u):
    p = jax.nn.sigmoid(b0 + jnp.append(0.0, b)[period] + u[herd])
    return {"y": jm.observe(incidence, Binomial(size, p)), "u": jm.observe(u, Normal(0, sd))}


def discoveries(y, mu, sigma, phi, u):
    return {
        "y": jm.observe(y, Poisson(jnp.exp(mu + u))),
        "first": jm.observe(u[0], Normal(0, sigma / jnp.sqrt(1 - phi**2))),
        "rest": jm.observe(u[1:], Normal(phi * u[:-1], sigma)),
    }


def nile(y, sd, sigma, u):
    return stats.norm.logpdf(y, u, sigma).sum() + stats.norm.logpdf(jnp.diff(u), 0, sd).sum()


def orange(circumference, age, Tree, Asym, xmid, scal, sd, sigma, u):
    mean = (Asym + u[Tree]) / (1 + jnp.exp((xmid - age) / scal))
    return {"y": jm.observe(circumference, Normal(mean, sigma)), "u": jm.observe(u, Normal(0, sd))}


def penicillin(diameter, plate, sample, b0, sd_plate, sd_sample, sigma, u, v):
    return {
        "y": jm.observe(diameter, Normal(b0 + u[plate] + v[sample], sigma)),
        "u": jm.observe(u, Normal(0, sd_plate)),
        "v": jm.observe(v, Normal(0, sd_sample)),
    }


def salamanders(count, site, spp, mined, b0, b, b_mined, zi0, zi_mined, dispersion, sd, u):
    mean = jnp.exp(b0 + jnp.append(0.0, b)[spp] + b_mined * mined + u[site])
    logit = zi0 + zi_mined * mined
    counted = jax.nn.log_sigmoid(-logit) + count * jnp.log(mean) + dispersion * jnp.log(dispersion)
    counted += gammaln(count + dispersion) - gammaln(dispersion) - gammaln(count + 1)
    counted -= (count + dispersion) * jnp.log(mean + dispersion)
    rows = jnp.where(count == 0, jnp.logaddexp(jax.nn.log_sigmoid(logit), counted), counted)
    return {"y": rows, "u": stats.norm.logpdf(u, 0, sd)}


def sleepstudy(Reaction, Days, Subject, b0, b1, sd0, sd1, corr, sigma, u):
    mean = b0 + u[Subject, 0] + (b1 + u[Subject, 1]) * Days
    covariance = jnp.array([[sd0**2, corr * sd0 * sd1], [corr * sd0 * sd1, sd1**2]])
    return {
        "y": jm.observe(Reaction, Normal(mean, sigma)),
        "u": jm.observe(u, MultivariateNormal(jnp.zeros(2), covariance)),
    }


def theoph(conc, Time, Dose, Subject, lKe, lKa, lCl, sd, sigma, u):
    ke, (ka, cl) = jnp.exp(lKe), jnp.exp(jnp.array([lKa, lCl]) + u)[Subject].T
    mean = Dose * ke * ka / (cl * (ka - ke)) * (jnp.exp(-ke * Time) - jnp.exp(-ka * Time))
    return {"y": jm.observe(conc, Normal(mean, sigma)), "u": jm.observe(u, Normal(0, sd))}


def toenail(y, terbinafine, time, patient, b, sd, u):
    logit = b[0] + b[1] * terbinafine + (b[2] + b[3] * terbinafine) * time + u[patient]
    return jnp.sum(y * logit - jnp.logaddexp(0, logit)) + stats.norm.logpdf(u, 0, sd).sum()


def dyestuff(Yield, Batch, b0, sd, sigma, u):
    return {"y": jm.observe(Yield, Normal(b0 + u[Batch], sigma)), "u": jm.observe(u, Normal(0, sd))}


def whole(tree):
    return tree["u"]


def column(i):
    return lambda tree: tree["u"][:, i]


z = np.zeros
CASES = {
    "cbpp": Case(cbpp, {"b0": 0, "b": z(3), "sd": 1, "u": z(15)}, ["u"], {"herd": whole}),
    "discoveries": Case(
        discoveries, {"mu": 0, "sigma": 1, "phi": 0, "u": z(100)}, ["u"], {"u": whole}
    ),
    "nile": Case(nile, {"sd": 1, "sigma": 1, "u": z(100)}, ["u"], {"level": whole}),
    "orange": Case(
        orange,
        {"Asym": 200, "xmid": 700, "scal": 300, "sd": 1, "sigma": 1, "u": z(5)},
        ["u"],
        {"Tree": whole},
    ),
    "penicillin": Case(
        penicillin,
        {"b0": 0, "sd_plate": 1, "sd_sample": 1, "sigma": 1, "u": z(24), "v": z(6)},
        ["u", "v"],
        {"plate": whole, "sample": lambda tree: tree["v"]},
    ),
    "salamanders": Case(
        salamanders,
        {"b0": 0, "b": z(6), "b_mined": 0, "zi0": 0, "zi_mined": 0, "dispersion": 1, "sd": 1}
        | {"u": z(23)},
        ["u"],
        {"site": whole},
    ),
    "sleepstudy": Case(
        sleepstudy,
        {"b0": 0, "b1": 0, "sd0": 1, "sd1": 1, "corr": 0, "sigma": 1, "u": z((18, 2))},
        ["u"],
        {"intercept": column(0), "slope": column(1)},
    ),
    "theoph": Case(
        theoph,
        {"lKe": -2, "lKa": 0, "lCl": -3, "sd": np.ones(2), "sigma": 1, "u": z((12, 2))},
        ["u"],
        {"lKa": column(0), "lCl": column(1)},
    ),
    "toenail": Case(toenail, {"b": z(4), "sd": 1, "u": z(294)}, ["u"], {"patient": whole}),
}
