"""However a model is written, it gets the fast program, and that equals plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special
from jax.scipy.signal import convolve2d
from jax.scipy.stats import multivariate_normal, norm
from numpy.testing import assert_allclose

import jaxmle as jm
from benchmarks.models import Model, collection
from jaxmle.distributions import Bernstein, Normal
from jaxmle.engine import compile as policy
from jaxmle.engine.build import build_problem
from jaxmle.engine.compile import UNOPTIMISED
from jaxmle.engine.problem import Settings
from jaxmle.ir import analysis, lowering, scans
from jaxmle.ir.operations import is_repeatable
from jaxmle.ir.program import Op
from jaxmle.model.binding import Signature
from jaxmle.objective import plan as plans
from jaxmle.objective.objective import Objective
from jaxmle.solver.arrays import lenient_promotion

X = np.linspace(0.1, 3, 403)


def circuit(x, p):
    z = jnp.stack([p[0] / (1 + (1j * x * p[1]) ** p[2]), jnp.sqrt(p[1] - 1j * x) ** -2], 1).sum(1)
    z = jnp.where(x > 1, z.conj(), jnp.exp(1j * p[2] * x) - z)
    return jnp.log(z).imag + jnp.abs(z) + jnp.angle(z) * jnp.real(z * z)


def looked_up(x, p):
    return jnp.take(p, (2 * x).astype(int), fill_value=0.5) * jnp.cumsum(p[::-1])[1] * x


def sums(x, p):
    spread = jnp.sum((x - p[0]) ** 2) / p[1]
    return 2 * (jnp.log(p[2] + x).sum() - spread) - jnp.log(jnp.sum(x ** p[2]))


def normalised_by_sums(x, p):
    """Some of the sums have blocks, and each depends on only some of the parameters."""
    peak, fall = jnp.exp(-((x - p[0]) ** 2)), jnp.exp(-p[1] * x)
    area = jnp.trapezoid(jnp.cos(p[2] * x[:50]) / peak.sum(), x[:50])
    return jnp.log(peak / peak.mean() + p[2] * fall / jnp.sqrt(fall @ fall)) * area


def held_sum(x, p):
    """The sum is held, so the loop in it needs no jets."""
    rows = lax.while_loop(lambda a: a.max() > 1, lambda a: a / 2, p[1] * x)
    return jnp.sin(p[0] * x) * p[2] * lax.stop_gradient(rows.sum())


def normalised_columns(x, p):
    shapes = jnp.exp(-x[:, None] * p)
    return (shapes / shapes.sum(axis=0)) @ (p * (x @ shapes)) * (shapes.T @ jnp.cos(x)).prod()


def two_responses(x, p):
    """Box and Draper's determinant."""
    residuals = jnp.stack([jnp.sin(p[0] * x) - p[1], jnp.exp(-p[2] * x)], axis=1)
    return -jnp.linalg.slogdet(residuals.T @ residuals)[1]


def normalised_by_a_loop(x, p):
    return jnp.sin(x * p[0]) / lax.scan(lambda a, _: (jnp.cos(a) + p[1], 0), p[2], length=20)[0]


def short_scan(x, p):
    last, steps = lax.scan(lambda a, c: (jnp.sin(a * c) + x, a * c), x, p, reverse=True)
    return last * steps[0] + steps[2] ** 2


def interpolated(x, p):
    knots = np.linspace(0, 3, 40)
    return jnp.interp(x, knots, jnp.sin(p[0] * knots)) * jnp.interp(x - p[1], knots, knots ** p[2])


def searched(x, p):
    """Some values lie on a knot, where the side matters."""
    knots, table = X[::20], jnp.cos(p[1] * np.arange(22.0))
    places = jnp.where(x > 2, p[0] * x, x)[:, None] * np.array([1, 0.5])
    left, right = (table[jnp.searchsorted(knots, places, side)] for side in ("left", "right"))
    return (left * jnp.exp(p[2] * right)).sum(axis=1)


def recursions(x, p):
    """A scan with a counter feeds a cumulative sum, and a row that is not in them comes first."""

    def step(state, row):
        count, level = state
        return (count + 1, p[0] * jnp.tanh(level) + row / (1 + count)), level * p[1]

    levels = lax.scan(step, (0, p[2] ** 2), jnp.sin(p[1] * x[1:]))[1]
    return x * jnp.cos(jnp.append(p[0], jnp.cumsum(levels) / 100))


def map_of_its_start(x, p):
    return p[1] * jnp.sin(x + lax.scan(lambda a, _: (jnp.cos(a) + 1, a), p[0], length=len(x))[1])


def from_the_end(x, p):
    risks = jnp.cumsum(jnp.exp(p[0] * x)[::-1])[::-1]
    return p[1] * jnp.log(risks) * lax.cumlogsumexp(p[2] * jnp.sin(x), reverse=True)


def small_matrices(x, p):
    """A filter that runs backwards, whose first results do not count."""
    matrix = jnp.array([[p[0] / 2, 0.1], [-p[1], 0.3]])

    def step(state, row):
        mean, spread = matrix @ state[0] + row, matrix @ state[1] @ matrix.T + jnp.eye(2)
        return (mean, spread), mean * special.logsumexp(spread[0])

    rows = jnp.sin(x[:, None] * p[1:])
    results = lax.scan(step, (p[:2], jnp.ones((2, 2))), rows, reverse=True)[1]
    return (results[:, 0] * jnp.cos(results[:, 1]))[3:-9:2]


def both_ways(x, p):
    return jnp.cumsum(jnp.sin(p[0] * x)) * lax.cumsum(jnp.cos(p[1] * x), reverse=True) * p[2]


def quadrature(x, p, count):
    nodes = np.linspace(0, 3, count)
    return jnp.log(jnp.exp(-p[0] * (x[:, None] - nodes) ** 2) @ jnp.exp(p[1] * nodes) + p[2])


def few_nodes(x, p):
    return quadrature(x, p, 20)


def many_nodes(x, p):
    return quadrature(x, p, 40)


def chosen_class(x, p):
    chances = jax.nn.softmax(x[:, None] * p).cumprod(axis=1)
    return jnp.log(chances[jnp.arange(len(x)), (X * 7).astype(int) % 3 - 1])


def library_rules(x, p):
    hinge = jax.nn.relu(x - p[0]) ** 3 + special.logit(x * p[1] / 4)
    return hinge * jax.checkpoint(jnp.hypot)(x, p[2])


@jax.custom_jvp
def soft_abs(x):
    return jnp.logaddexp(x, -x)


soft_abs.defjvps(lambda tangent, _, x: tangent * jnp.tanh(x))


def own_rule(x, p):
    return soft_abs(p[0] * x - p[1]) * p[2]


def kepler(x, p):
    return p[0] * lax.fori_loop(0, 20, lambda _, angle: x + p[2] + p[1] * jnp.sin(angle), x)


def simulated(x, p):
    draws = jax.random.normal(jax.random.key(0), (len(x), 4))
    return jnp.log(jax.nn.sigmoid(p[0] + (p[1] + p[2] * draws) * x[:, None]).mean(axis=1))


def with_tables(x, p):
    line = special.wofz(x - p[0] + 1j * p[1])
    return line.real * line.imag + special.dawsn(x * p[2]) * special.sici(p[0] * x)[1]


def series(x, p):
    return special.zeta(1 + p[0], x + p[1]) * special.fresnel(p[2] * x)[1]


def integral(x, p):
    return special.expi(p[0] * x)


def joined(x, p):
    first = jnp.concatenate([p[1:], jnp.sin(p[0] * x[2:350])])
    return x * jnp.concatenate([first, p[2] * x[350:]]) ** 2


def differenced(x, p):
    return jnp.log(jnp.diff(special.ndtr((x - p[0]) / p[1]), prepend=0.0) + p[2])


def rolled(x, p):
    table = jnp.exp(-jnp.outer(p, x))
    return (jnp.roll(table, 5, axis=1) * table).sum(axis=0)


def products(x, p):
    residuals = jnp.sin(p[0] * x) - p[1]
    return residuals @ residuals / p[2] - 2 * jnp.dot(x, jnp.exp(p[2] * x))


def squared_norm(x, p):
    return -(jnp.linalg.norm(jnp.sin(p[0] * x) - p[1]) ** 2) / p[2]


def flattened(x, p):
    return jnp.tanh(jnp.outer(p, np.linspace(0, 1, 10_000) + x[0]).ravel() - p[0])


def mapped(x, p):
    return lax.map(lambda t: jnp.sum(jnp.cos(p * t)) * p[0], x)


def repeated(x, p):
    return jnp.sin(jnp.repeat(p, 134) * x[1:]) * jnp.tile(p[1:], 201)


def solved(x, p):
    matrix = jnp.array([[p[0], 0.1], [p[2] / 4, p[1]]])
    sides = jnp.stack([jnp.sin(np.arange(1200.0)), p[2] + jnp.cos(np.arange(1200.0))])
    by_rows = jax.vmap(lambda side: jnp.linalg.solve(matrix, side))(sides.T)
    return jnp.linalg.solve(matrix, sides)[0] * by_rows[:, 1] * x[0]


def in_pieces(x, p):
    pieces = [lambda x: p[0] * x, lambda x: jnp.sin(p[1] * x), p[2]]
    return jnp.piecewise(x, [x < p[1], x > 2], pieces) * jnp.argmin((x[:, None] - p) ** 2, axis=1)


def own_covariances(x, p):
    """Each row has a matrix of its own."""

    def one(x):
        c, r = jnp.array([[2, p[1]], [p[1], p[0]]]) + jnp.diag(jnp.stack([x, x * x])), x - p[1:]
        return multivariate_normal.logpdf(r, p[:2], c) * (r @ jnp.linalg.solve(c, r))

    return jax.vmap(one)(x)


def integrator(x, p):
    """Two coupled states, with a clock and a coefficient for each step."""

    def step(state, weight):
        a, b, time = state
        flow = weight * x * a / (p[2] + b**2)
        return (a - flow, b + flow * jnp.cos(time), time + p[1] / 9), None

    start = p[0] + 0 * x, 0 * x, p[1]
    a, b, time = lax.scan(step, start, jnp.linspace(0.01, 0.02, 15), reverse=True)[0]
    return a * b + time


def coupled_iteration(x, p):
    """Its rows depend on each other, so it must not be cut into blocks."""
    return p[2] * lax.fori_loop(0, 15, lambda _, a: jnp.tanh(p[0] * x - p[1] * a.mean()), x)


def python_loop(x, p):
    amount = p[0] + 0 * x
    for _ in range(20):
        amount -= x / 30 * p[1] * amount / (p[2] + amount)
    return amount


def updated(x, p):
    table = jnp.ones((len(x), 4)).at[:, 0].set(p[0] * x).at[:, 1:3].multiply(x[:, None] * p[1:])
    table = table.at[:, -2].add(jnp.tan(p[0] * x / 5)).at[:, 3].subtract(p[1])
    return jnp.sin(table).prod(axis=1)


def folded(x, p):
    return jnp.cbrt(x - p[0]) * ((3 * x - 4) % p[1]) + special.digamma(p[2] * x - 1)


def scaled_product(x, p):
    return jnp.sin(p[0] * jnp.stack([x, x * x], axis=1) @ p[1:])


MODELS = collection(len(X)) | {
    f.__name__: Model(f, {"x": X}, [1.3, 0.7, 0.8])
    for f in (
        circuit,
        looked_up,
        sums,
        short_scan,
        normalised_by_sums,
        held_sum,
        normalised_columns,
        two_responses,
        normalised_by_a_loop,
        interpolated,
        searched,
        recursions,
        map_of_its_start,
        from_the_end,
        small_matrices,
        both_ways,
        few_nodes,
        many_nodes,
        chosen_class,
        library_rules,
        own_rule,
        kepler,
        simulated,
        with_tables,
        series,
        integral,
        joined,
        differenced,
        rolled,
        products,
        squared_norm,
        flattened,
        mapped,
        repeated,
        solved,
        in_pieces,
        own_covariances,
        scaled_product,
        integrator,
        python_loop,
        updated,
        folded,
    )
}


ON_LONG_RUNS = "small_matrices", "few_nodes", "many_nodes"


def by_jets(model, data, p):
    """The fastest plan, which must use jets, and its value, score and curvature."""
    settings = Settings(Signature(model), "hessian", None, np.dtype(float))
    problem = build_problem(settings, data, {"p": p}, None, None)
    with jax.enable_x64(), lenient_promotion():
        plan = plans.Plan(problem.likelihood, "blocks")
    assert plan.jets
    return plan, lambda *at: Objective(plan, plan.prepare(problem.inputs)).value_grad_hessian(*at)


def checked_jets(density, data, p, direction, **tolerances):
    """The plan, once its derivatives along one direction are seen to be plain JAX's."""
    plan, expand = by_jets(density, data, p)

    def both(p):
        found = expand(p)
        plain = jax.value_and_grad(lambda p: density(**data, p=p).sum())
        (value, score), (_, bend) = jax.jvp(plain, (p,), (direction,))
        return (*found[:2], -found.curvature @ direction), (value, score, bend)

    with jax.enable_x64(), lenient_promotion():
        for found, expected in zip(*jax.jit(both, compiler_options=UNOPTIMISED)(p), strict=True):
            assert_allclose(found, expected, **tolerances)
    return plan


@pytest.mark.parametrize("name", MODELS)
def test_jets_in_blocks(name, monkeypatch):
    monkeypatch.setattr(plans, "JETS_BLOCK", 100)
    monkeypatch.setattr(lowering, "LONG_RUN", len(X) if name in ON_LONG_RUNS else lowering.LONG_RUN)
    density, data, start = MODELS[name]
    p, direction = 1.01 * np.array(start) + 0.01, np.arange(1.0, len(start) + 1)
    plan = checked_jets(density, data, p, direction, rtol=1e-9, atol=1e-9)
    if density is two_responses:  # its W is one number, so only the sums inside have rows
        assert [stage.parts[0].block > 0 for stage in plan.stages] == [True] * 4 + [False]
    elif density in (recursions, map_of_its_start, from_the_end, small_matrices):
        assert any(part.carries for part in plan.all_parts)
    elif density is both_ways:
        assert not any(part.block for part in plan.all_parts)
    else:
        assert plan.has_blocks


IMAGES = {
    "flattened": lambda at, p: jnp.exp(at.reshape(-1, 2) @ p[1:]).reshape(6, 7) * p[0],
    "turned": lambda at, p: jnp.exp(at.T.reshape(2, -1).T @ p[1:]).reshape(7, 6).T * at[..., 0],
    "misread": lambda at, p: jnp.exp(at.reshape(-1, 2) @ p[1:]).reshape(7, 6) * p[0],
    "shifted": lambda at, p: jnp.exp(at.reshape(-1, 2) @ p[1:])[7:].reshape(5, 7) * at[1:, :, 0],
    "pdf": lambda at, p: multivariate_normal.pdf(at, p[1:], p[0] * jnp.eye(2) + p[2] / 9),
    "separable": lambda at, p: jnp.outer(
        norm.cdf(at[:, 0, 0], p[0]), norm.cdf(at[0, :, 1], *p[1:])
    ),
    "beyond": lambda at, p: jnp.exp(at @ p[1:]).at[9].set(p[0]).at[2].add(p[0]),
    "blurred": lambda at, p: convolve2d(jnp.exp(at @ p[1:]), p[0] * at[:2, :3, 0], "same"),
}


@pytest.mark.parametrize("name", IMAGES)
def test_jets_on_a_small_image(name):
    at, p = np.random.default_rng(0).random((6, 7, 2)), np.array([1.3, 0.7, 0.8])
    checked_jets(lambda at, p: IMAGES[name](at, p) ** 2, {"at": at}, p, p[::-1], rtol=1e-10)


def test_a_loop_whose_rows_depend_on_each_other():
    def problem_of(density):
        settings = Settings(Signature(density), "hessian", None, np.dtype(float))
        return build_problem(settings, {"x": np.resize(X, 10**5)}, {"p": np.ones(3)}, None, None)

    assert problem_of(kepler).executables.rewritten.has_blocks
    assert not problem_of(coupled_iteration).executables.rewritten.has_blocks


def test_a_scaled_matrix_does_not_count_as_work():
    plan, _ = by_jets(scaled_product, {"x": X}, np.ones(3))
    assert plan.likelihood.largest == len(X)


def four_lines(x, p):
    return sum((p[i] / (1 + ((x - p[i + 1]) / p[i + 2]) ** 2) for i in (1, 4, 7, 10)), p[0])


@pytest.mark.parametrize(
    "density",
    [
        lambda x, p: norm.logpdf(jnp.sin(x), four_lines(x, p), p[13] + p[1] * x),
        lambda x, p: jnp.log(four_lines(x, p)) * jnp.sqrt(four_lines(2 * x, p[::-1])),
        lambda x, p: jnp.log(four_lines(x, p)) - jnp.log(four_lines(x[::2], p).mean()),
    ],
)
def test_many_slopes_are_summed_by_a_product_of_matrices(density, monkeypatch):
    monkeypatch.setattr(plans, "JETS_BLOCK", 100)
    monkeypatch.setattr(analysis, "MOST_JETS_WHEN_MIXING", analysis.MOST_JETS)
    p = np.linspace(0.5, 2, 14)
    checked_jets(density, {"x": X}, p, np.cos(np.arange(14.0)), rtol=1e-9)
    with jax.enable_x64(), lenient_promotion():
        assert "f64[14,14] = dot_general" in str(
            jax.make_jaxpr(by_jets(density, {"x": X}, p)[1])(p)
        )


@pytest.mark.parametrize("mixing", [jnp.sin, jnp.cumsum, jnp.flip])
@pytest.mark.parametrize("many", [2, analysis.MANY_SLOPES])
def test_both_curvatures_of_observed_terms(mixing, many, monkeypatch):
    """The mean and the scale share a parameter, and a second term reads the mean as well."""
    monkeypatch.setattr(analysis, "MANY_SLOPES", many)

    def parts(p):
        return p[0] * jnp.exp(-p[1] * X), p[2] + p[1] * X

    def model(y, p):
        mean, scale = parts(p)
        return {"data": jm.observe(y, Normal(mean, scale)), "rest": -(mixing(mean) ** 2) / 1e3}

    def rest(p):
        return model(y, p)["rest"].sum()

    y, p = np.cos(X), np.array([1.3, 0.7, 0.8])
    _, expand = by_jets(model, {"y": y}, p)

    def both(p, exact):
        found = expand(p, exact)
        whole = jax.grad(lambda p: norm.logpdf(y, *parts(p)).sum() + rest(p))
        a, b = (slopes / parts(p)[1][:, None] for slopes in jax.jacfwd(parts)(p))
        fisher = a.T @ a + 2 * b.T @ b - jax.hessian(rest)(p)
        return found[1:], (whole(p), jnp.where(exact, -jax.jacfwd(whole)(p), fisher))

    with jax.enable_x64():
        compiled = jax.jit(both, compiler_options=UNOPTIMISED)
        for exact in (True, False):
            for found, expected in zip(*compiled(p, exact), strict=True):
                assert_allclose(found, expected, rtol=1e-10)


@pytest.mark.parametrize(("length", "reverse"), [(1200, False), (1031, False), (1031, True)])
def test_a_long_scan_in_chunks(length, reverse):
    """1031 is a prime, so some steps are left over."""
    y = np.random.default_rng(0).normal(size=length)

    def density(y, p):
        def step(state, y):
            mean, variance = state
            return (p[0] * y, p[1] + p[2] * variance + 0.1 * (y - mean) ** 2), jnp.stack(state)

        last, states = lax.scan(step, (0.0, 1.0), y, reverse=reverse)
        return norm.logpdf(y, states[:, 0] + 0.1 * last[1], jnp.sqrt(states[:, 1]))

    p = np.array([0.2, 0.3, 0.5])
    with pytest.warns(jm.FitWarning, match="MAX_STEPS"):
        fit = jm.fit(density, {"y": y}, {"p": p}, max_steps=0)
    with jax.enable_x64():
        plain = jax.value_and_grad(lambda p: density(y, p).sum())
        expected = jax.jit(lambda p: (*plain(p), jax.jacfwd(plain)(p)[1]))(p)
    for found, known in zip((fit.loglik, fit.score, fit.hessian), expected, strict=True):
        assert_allclose(found, known, rtol=1e-10)


@pytest.mark.parametrize("chunk", [4096, 50, 13])
def test_jets_through_a_recursion(chunk, monkeypatch):
    """The state has a counter and a part that no parameter reaches."""
    monkeypatch.setattr(scans, "JETS_CHUNK", chunk)

    def density(x, p):
        def step(state, row):
            count, last, level = state
            level = jnp.where(count > 3, p[0] * jnp.tanh(level) + row[0] * last, p[1])
            return (count + 1, row[1], level), (level**2, row[1])

        (*_, end), (squares, copies) = lax.scan(step, (0, 1.0, p[2]), (jnp.sin(p[2] * x), x))
        return jnp.log1p(squares) * copies * end

    for direction in np.eye(3):
        checked_jets(density, {"x": X}, np.array([0.6, 0.3, 1.4]), direction, rtol=1e-10)


WRAPPERS = {
    "checkpoint": jax.checkpoint,
    "short loop": lambda f: lambda x: lax.map(f, x[None])[0],
}


@pytest.mark.parametrize("wrap", [*WRAPPERS.values(), lambda f: lambda x: lax.map(f, x)])
def test_a_call_that_holds_constants_of_its_own(wrap, monkeypatch):
    monkeypatch.setattr(policy, "HEAVY_SECONDS", -1)
    table = np.array([1.0, 2, 3])
    scaled = jax.jit(lambda x: x * jnp.sum(table))
    fit = jm.fit(lambda x, a: norm.logpdf(x, wrap(scaled)(a * x)), {"x": X}, {"a": 1})
    assert_allclose(fit.values["a"], 1 / 6)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_check_inside_a_call_still_applies(name, monkeypatch):
    """The best polynomial for these data is negative at both ends."""
    monkeypatch.setattr(policy, "HEAVY_SECONDS", -1)
    x = np.random.default_rng(0).beta(8, 8, 500)
    density = WRAPPERS[name](lambda c: Bernstein(jnp.stack([c, 1, c]), 0, 1).log_prob(x))
    with pytest.warns(jm.FitWarning):
        fit = jm.fit(lambda c: density(c), {}, {"c": 0.5})
    assert not fit.ok
    assert fit.values["c"] > -1e-6


def test_a_rule_that_is_not_elementwise_keeps_its_shape():
    """JAX differentiates zeta by a series with an axis of its own."""
    smoothed = jax.custom_jvp(lambda x: jnp.sin(x))
    smoothed.defjvps(lambda tangent, _, x: tangent * jnp.cos(x).mean())

    def repeats(function):
        (equation,) = jax.make_jaxpr(function)(jnp.ones(5)).eqns
        return is_repeatable(Op.of(equation)._replace(outputs=(0,)))

    assert repeats(soft_abs)
    assert not repeats(smoothed)
    assert not repeats(lambda x: special.zeta(x, x))
