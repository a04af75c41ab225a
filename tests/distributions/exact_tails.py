"""log P(X ≤ x) and log P(X > x) in mpmath. Each function takes the value first."""

import mpmath as mp

from tests.distributions import exact
from tests.distributions.exact import exp, log1mexp, normal_tail

CERTAIN = (mp.mpf(0), -mp.inf)


def from_upper(above):
    return log1mexp(above), above


def symmetric(offset, log_tail):
    return from_upper(log_tail)[:: -1 if offset < 0 else 1]


def from_hazard(log_hazard):
    return (log_hazard, mp.mpf(0)) if log_hazard < -1e4 else from_upper(-exp(log_hazard))


def normal(x, loc, scale):
    return symmetric(x - loc, normal_tail(abs(x - loc) / scale))


def cauchy(x, loc, scale):
    return symmetric(x - loc, mp.log(mp.atan2(scale, abs(x - loc)) / mp.pi))


def laplace(x, loc, scale):
    return symmetric(x - loc, -abs(x - loc) / scale - mp.log(2))


def logistic(x, loc, scale):
    return symmetric(x - loc, exact.log_sigmoid(-abs(x - loc) / scale))


def uniform(x, low, high):
    return from_upper(mp.log(min(max((high - x) / (high - low), 0), 1)))


def exponential(x, scale):
    return from_upper(-x / scale)


def log_normal(x, mu, sigma):
    return normal(mp.log(x), mu, sigma)


def weibull(x, shape, scale):
    return from_hazard(shape * mp.log(x / scale))


def gev(x, loc, scale, xi):
    return from_hazard(-exact.reduced((x - loc) / scale, xi))[::-1]


def pareto(x, scale, xi):
    return from_upper(-exact.reduced(x / scale, xi))


def crystal_ball(x, beta, m, loc, scale):
    z, (tail, whole) = (x - loc) / scale, exact.crystal_ball_areas(beta, m)
    if z < -beta:
        fall = (1 - 1 / m) * exact.reduced(-beta * (z + beta), 1 / m)
        return from_upper(tail - whole - fall)[::-1]
    unit = mp.log(2 * mp.pi) / 2 - whole
    if z > 0 or beta < 1:
        return from_upper(normal_tail(z) + unit)
    here = normal_tail(-z) + unit
    rest = exp(tail - whole - here) - exp(normal_tail(beta) + unit - here) if beta < mp.inf else 0
    return from_upper(here + mp.log1p(rest))[::-1]


def double_crystal_ball(*point):
    side, share = exact.double_crystal_ball_side(*point)
    tails = from_upper(crystal_ball(*side)[0] + share)
    return tails[::-1] if point[0] < point[-2] else tails


def voigt(x, loc, sigma, gamma):
    if not gamma or not sigma:
        return (cauchy if gamma else normal)(x, loc, sigma + gamma)
    distance = abs(x - loc)
    if mp.hypot(distance, gamma) > 1e8 * sigma:
        return cauchy(x, loc, gamma)
    # The Cauchy's tail, less the step that it becomes at gamma = 0, averaged over the normal.
    centre, width = distance / sigma, gamma / sigma
    size = width / (1 + width + centre)

    def excess(t):
        return mp.atan2(width, t) / size * (mp.npdf(t - centre) - mp.npdf(t + centre))

    with mp.workdps(25):
        ends = {0, min(width, 1), 1, *(max(centre + k, 0) for k in (-12, -4, 0, 4, 12))}
        extra = size * mp.quad(excess, sorted(ends)) / mp.pi
    return symmetric(x - loc, mp.log(exp(normal_tail(centre)) + extra))


def of_log_concave(log_density, at, slope, bend):
    """Both tails at a point, given the log-density and its first two derivatives there."""
    step = -mp.sign(slope or 1) / (abs(slope) + mp.sqrt(-bend))
    top, precision = log_density(at), mp.mp.prec

    def height(t):
        with mp.workprec(precision):
            return exp(log_density(at + step * t) - top)

    with mp.workdps(16):
        area, start, width = mp.mpf(0), 0, 1
        while height(start) > 1e-19:
            # Panels grow while the density is flat, and shrink where it falls steeply.
            while height(start + width) < height(start) * 1e-8:
                width /= 2
            area += mp.quad(height, [start, start + width], method="gauss-legendre", maxdegree=3)
            start, width = start + width, 2 * width
    return from_upper(top + mp.log(area * abs(step)))[:: 1 if step > 0 else -1]


def incomplete_gamma(a, x):
    if x == mp.inf:
        return CERTAIN
    if x < 10:
        return from_upper(exact.poisson(a, x) + mp.log(mp.hyp1f1(1, a + 1, x)))[::-1]
    norm = mp.loggamma(a)
    return of_log_concave(lambda t: a * t - exp(t) - norm, mp.log(x), a - x, -x)


def incomplete_beta(a, b, logit):
    if logit > 0:
        return incomplete_beta(b, a, -logit)[::-1]
    if logit == -mp.inf:
        return CERTAIN[::-1]
    x, norm = exp(exact.log_sigmoid(logit)), exact.log_beta(a, b)

    def log_density(t):
        return a * t + (a + b) * exact.log_sigmoid(-t) - norm

    if (a + b) * x < 10 + a / 2:
        total, term, n = 0, mp.mpf(1), 0
        while term > mp.eps:
            total, term, n = total + term, term * x * (a + b + n) / (a + 1 + n), n + 1
        return from_upper(log_density(logit) + mp.log(total / a))[::-1]
    return of_log_concave(log_density, logit, a - (a + b) * x, -(a + b) * x * (1 - x))


def gamma(x, shape, scale):
    return incomplete_gamma(shape, x / scale)


def beta(x, a, b):
    return incomplete_beta(a, b, mp.log(x / (1 - x)))


def student(x, df, loc, scale):
    if df == mp.inf:
        return normal(x, loc, scale)
    logit = mp.log(((x - loc) / scale) ** 2 / df)
    return symmetric(x - loc, incomplete_beta(mp.mpf(0.5), df / 2, logit)[1] - mp.log(2))


def poisson(k, mean):
    return incomplete_gamma(k + 1, mean)[::-1]


def negative_binomial(k, mean, r):
    return poisson(k, mean) if r == mp.inf else incomplete_beta(k + 1, r, mp.log(mean / r))[::-1]


def negative_binomial_by_alpha(k, mean, alpha):
    return negative_binomial(k, mean, 1 / alpha if alpha else mp.inf)


def binomial_by_logits(k, n, logit):
    return CERTAIN if k >= n else incomplete_beta(k + 1, n - k, logit)[::-1]


def binomial(k, n, p):
    return binomial_by_logits(k, n, mp.log(p) - mp.log(1 - p))


def bernoulli(k, p):
    return binomial(k, 1, p)
