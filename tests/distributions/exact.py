"""Log-densities in mpmath, from their textbook definitions. Each takes the value first."""

import mpmath as mp


def xlog(x, y):
    return x * mp.log(y) if x else mp.mpf(0)


def exp(x):
    """mpmath would spend for ever on a number whose exponent alone is beyond any float."""
    return mp.inf if x > 1e5 else mp.mpf(0) if x < -1e5 else mp.exp(x)


def log1mexp(x):
    return mp.log(-mp.expm1(x)) if x > -1 else mp.log1p(-exp(x))


def log_sigmoid(x):
    return min(x, 0) - mp.log1p(exp(-abs(x)))


def normal(x, loc, scale):
    return -(((x - loc) / scale) ** 2) / 2 - mp.log(scale * mp.sqrt(2 * mp.pi))


def student(x, df, loc, scale):
    if df == mp.inf:
        return normal(x, loc, scale)
    peak = mp.loggamma((df + 1) / 2) - mp.loggamma(df / 2) - mp.log(mp.sqrt(df * mp.pi) * scale)
    return peak - (df + 1) / 2 * mp.log1p(((x - loc) / scale) ** 2 / df)


def cauchy(x, loc, scale):
    return mp.log(scale / mp.pi / (scale**2 + (x - loc) ** 2))


def laplace(x, loc, scale):
    return -abs(x - loc) / scale - mp.log(2 * scale)


def logistic(x, loc, scale):
    return log_sigmoid((x - loc) / scale) + log_sigmoid((loc - x) / scale) - mp.log(scale)


def uniform(x, low, high):
    return -mp.log(high - low) if low <= x <= high else -mp.inf


def exponential(x, scale):
    return -x / scale - mp.log(scale)


def log_normal(x, mu, sigma):
    return normal(mp.log(x), mu, sigma) - mp.log(x)


def gamma(x, shape, scale):
    return shape * mp.log(x / scale) - x / scale - mp.log(x) - mp.loggamma(shape)


def weibull(x, shape, scale):
    power = shape * mp.log(x / scale)
    return mp.log(shape / x) + power - exp(power)


def log_beta(a, b):
    return mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)


def beta(x, a, b):
    return (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x) - log_beta(a, b)


def reduced(z, xi):
    if xi * z <= -1:
        return mp.sign(z) * mp.inf
    return mp.log1p(xi * z) / xi if xi else z


def gev(x, loc, scale, xi):
    t = reduced((x - loc) / scale, xi)
    return -mp.inf if mp.isinf(t) else -(1 + xi) * t - exp(-t) - mp.log(scale)


def pareto(x, scale, xi):
    t = reduced(x / scale, xi)
    return -mp.inf if mp.isinf(t) else -(1 + xi) * t - mp.log(scale)


def normal_tail(z):
    """log P(Z > z)."""
    if z < 0:
        return log1mexp(normal_tail(-z))
    return mp.log(mp.ncdf(-z)) if z < 1e10 else normal(z, 0, 1) - mp.log(z)


def crystal_ball_areas(beta, m):
    """The logarithms of the tail's area and of the whole area, for a height of 1."""
    tail = -mp.log(beta * (1 - 1 / m)) - beta**2 / 2
    return tail, mp.log(exp(tail) + mp.sqrt(2 * mp.pi) * exp(normal_tail(-beta)))


def crystal_ball(x, beta, m, loc, scale):
    z = (x - loc) / scale
    height = -z * z / 2 if z > -beta else -(beta**2) / 2 - reduced(-beta * (z + beta), 1 / m)
    return height - crystal_ball_areas(beta, m)[1] - mp.log(scale)


def double_crystal_ball_side(x, beta_left, m_left, beta_right, m_right, loc, scale):
    """The arguments of the one-sided peak that holds x, and the log of its area over the whole."""
    sides = (beta_left, m_left), (beta_right, m_right)
    areas = [crystal_ball_areas(*side)[1] for side in sides]
    whole = mp.log(mp.fsum(map(mp.exp, areas)) - mp.sqrt(2 * mp.pi))
    return (-abs(x - loc), *sides[x >= loc], 0, scale), areas[x >= loc] - whole


def double_crystal_ball(*point):
    side, share = double_crystal_ball_side(*point)
    return crystal_ball(*side) + share


def voigt(x, loc, sigma, gamma):
    if not gamma:
        return normal(x, loc, sigma)
    w = mp.mpc(gamma, loc - x)
    if abs(w) > 1e4 * sigma:  # the asymptotic series of the Faddeeva function
        terms = (mp.fac2(2 * k - 1) * (-((sigma / w) ** 2)) ** k for k in range(8))
        return mp.log((mp.fsum(terms) / w).real / mp.pi)
    w /= sigma * mp.sqrt(2)
    return mp.log((mp.exp(w * w) * mp.erfc(w)).real / sigma / mp.sqrt(2 * mp.pi))


def poisson(k, mean):
    return -mp.inf if mean == mp.inf else xlog(k, mean) - mean - mp.loggamma(k + 1)


def negative_binomial(k, mean, r):
    if r == mp.inf:
        return poisson(k, mean)
    ways = mp.loggamma(k + r) - mp.loggamma(r) - mp.loggamma(k + 1)
    return ways - r * mp.log1p(mean / r) + xlog(k, mean / (mean + r))


def negative_binomial_by_alpha(k, mean, alpha):
    return negative_binomial(k, mean, 1 / alpha if alpha else mp.inf)


def ways(k, n):
    return mp.loggamma(n + 1) - mp.loggamma(k + 1) - mp.loggamma(n - k + 1)


def binomial(k, n, p):
    return ways(k, n) + xlog(k, p) + xlog(n - k, 1 - p) if k <= n else -mp.inf


def binomial_by_logits(k, n, logit):
    if k > n:
        return -mp.inf
    pairs = [(k, logit), (n - k, -logit)]
    return ways(k, n) + mp.fsum(count * log_sigmoid(t) for count, t in pairs if count)


def bernoulli(k, p):
    return binomial(k, 1, p)
