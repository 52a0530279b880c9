"""Facts about the method and its solvers, in the order of the two files."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy.interpolate import CubicSpline, RectBivariateSpline
from scipy.special import ive

import deeponet_attention as da
import solvers
from deeponet_support import checkpoints, fingerprints, jobs

ROOT = Path(__file__).parent
PI = np.pi
TINY = dict(width=8, layers=2, functions=2, points=8, train_functions=8, steps=6, optimizer="adam")
WAVES = (("waves", 2),)


def rng():
    return np.random.default_rng(0)


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def problem_of(pde, **settings):
    return da.problem_for(da.configure(pde=pde, **settings))


def shapes(config, problem):
    return fingerprints.shapes(da, config, problem)


def untrained(problem=None, **settings):
    """A model with random parameters (NumPy draws them: JAX would compile for each shape)."""
    config = da.configure(**TINY | settings)
    problem = problem or da.problem_for(config)
    draw = rng().normal
    params = jax.tree.map(lambda x: np.float32(draw(0, 0.5, x.shape)), shapes(config, problem))
    scales = *[da.Scale((0.0,), (1.0,))] * 3, da.unit_box(problem.sensors)
    return da.Model(params, config, problem, *scales)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


# Random fields --------------------------------------------------------------------------------


def test_smooth_field_has_the_gaussian_covariance():
    f, x = solvers.random_smooth_field(rng(), 40_000), np.linspace(0, 1, 100)
    assert np.abs(f.T @ f / len(f) - np.exp(-((x[:, None] - x) ** 2) / 0.08)).max() < 0.03


def test_periodic_field_has_the_covariance_of_its_series():
    u, x = solvers.random_periodic_field(rng(), 40_000), np.linspace(0, 1, 101)
    k = 2 * PI * np.arange(1, 200)
    exact = np.cos((x[:, None] - x)[..., None] * k) @ (2 * 625**2 / (k**2 + 25) ** 4)
    assert np.abs(u.T @ u / len(u) - exact).max() < 0.03 * exact.max()
    assert np.array_equal(u[:, 0], u[:, -1])


def test_rough_field_is_standardised_and_its_power_falls_as_k_cubed():
    f = solvers.random_rough_field(rng(), 4000)
    assert np.allclose(f.mean(axis=(1, 2)), 0) and np.allclose(f.std(axis=(1, 2)), 1)
    power, k = (np.abs(np.fft.fft2(f)) ** 2).mean(axis=0), np.arange(2, 12)
    for line, wavenumber in (power[k, 0], k), (power[0, k], k), (power[k, k], k * 2**0.5):
        assert np.allclose(line * wavenumber**3, power[4, 3] * 5**3, rtol=0.12)


# Solvers --------------------------------------------------------------------------------------


def cole_hopf(x, t, viscosity, amplitude=0.3):
    """The exact solution of Burgers' equation from u = amplitude · sin 2πx."""
    n = np.arange(1, 80)[:, None, None]
    z = amplitude / (4 * PI * viscosity)
    terms = 2 * ive(n, z) * np.exp(-viscosity * (2 * PI * n) ** 2 * t)
    phi = ive(0, z) + (terms * np.cos(2 * PI * n * x)).sum(axis=0)
    return 2 * viscosity * (terms * 2 * PI * n * np.sin(2 * PI * n * x)).sum(axis=0) / phi


@pytest.mark.parametrize("sensors, viscosity", [(101, 0.01), (34, 0.003)])
def test_burgers_solver_matches_cole_hopf(sensors, viscosity):
    x, t = np.linspace(0, 1, sensors), np.linspace(0, 1, 101)
    u = solvers.solve_burgers([0.3 * np.sin(2 * PI * x)], viscosity=viscosity)[0]
    assert distance(u, cole_hopf(x[:, None], t, viscosity)) < 1e-6


@pytest.mark.parametrize("sensors, diffusion", [(100, 0.01), (151, 0.3)])
def test_diffusion_solver_matches_a_sine_mode(sensors, diffusion):
    mode, rate = np.sin(2 * PI * np.linspace(0, 1, sensors)), diffusion * (2 * PI) ** 2
    u = solvers.solve_diffusion_reaction([mode], diffusion=diffusion, reaction=0)[0]
    assert distance(u, np.outer(mode, 1 - np.exp(-rate * np.linspace(0, 1, 100))) / rate) < 1e-6


def test_reaction_away_from_the_ends_is_the_tangent():  # u' = u² + 1
    u = solvers.solve_diffusion_reaction(np.ones((1, 21)), diffusion=0.002, reaction=1)[0]
    assert distance(u[10], np.tan(np.linspace(0, 1, 100))) < 1e-6


def test_poisson_solver_nears_a_sine_mode_at_second_order():  # the order of a bilinear source
    def error(n):
        x = np.linspace(0, 1, n)
        f = np.outer(np.sin(PI * x), np.sin(2 * PI * x))
        return distance(solvers.solve_poisson([f], conductivity=2)[0], f / (2 * 5 * PI**2))

    assert error(33) < 5e-3
    assert np.log2(error(17) / error(33)) == pytest.approx(2, abs=0.05)


def test_poisson_solver_is_exact_for_a_bilinear_source():
    x, k = np.linspace(0, 1, 32), PI * np.arange(1, 3000)
    of_x, of_one = -2 * np.cos(k) / k, 2 * (1 - np.cos(k)) / k  # sine series of x and of 1
    series = np.outer(of_x, of_one - of_x) / (0.01 * (k[:, None] ** 2 + k**2))
    exact = np.sin(np.outer(x, k)) @ series @ np.sin(np.outer(k, x))
    assert distance(solvers.solve_poisson([np.outer(x, 1 - x)])[0], exact) < 1e-6


def test_time_stepping_is_of_fourth_order():  # v' = -2v + v² has v = 2 / (1 + exp 2t)
    def error(steps):
        v = solvers._etdrk4(np.ones((1, 1)), np.array([-2.0]), np.square, 2, steps)
        return abs(v[0, -1, 0] - 2 / (1 + np.exp(2)))

    assert np.log2(error(16) / error(32)) == pytest.approx(4, abs=0.2)


@pytest.mark.parametrize(
    "pde, coarse, fine, order",
    [("dr", 16, 300, 4), ("burgers", 12, 400, 4), ("poisson", 64, 30_000, 2)],
)
def test_solvers_converge_and_choose_enough_resolution(pde, coarse, fine, order):
    solve = getattr(solvers, "solve_" + {"dr": "diffusion_reaction"}.get(pde, pde))
    a = da.BENCHMARKS[pde][1](rng(), 6)
    refined = solve(a, resolution=fine)
    assert max(map(distance, solve(a), refined)) < 1e-5
    errors = [distance(solve(a, resolution=n), refined) for n in (coarse, 2 * coarse)]
    assert errors[0] / errors[1] > 2**order


def test_solvers_say_when_they_cannot():
    with pytest.raises(ValueError, match="blows up"):
        solvers.solve_diffusion_reaction(np.ones((1, 10)), reaction=50)
    with pytest.raises(ValueError, match="periodic"):
        solvers.solve_burgers([np.linspace(0, 1, 11)])
    with pytest.raises(ValueError, match="viscosity"):
        solvers.solve_burgers(np.ones((1, 11)), viscosity=0)
    with pytest.raises(ValueError, match="shape"):
        solvers.solve_poisson(np.ones((1, 1024)))
    with pytest.raises(ValueError, match="NaN"):
        solvers.solve_diffusion_reaction(np.full((1, 100), np.nan))


# Attention and encodings ----------------------------------------------------------------------


@pytest.mark.parametrize("heads", [1, 4])
def test_attention_equals_the_library_and_ignores_token_order(heads):
    q, k, v = np.split(rng().normal(size=(19, 16)).astype(np.float32), [5, 12])
    ours = jax.jit(da.attention, static_argnums=3)
    theirs = jax.jit(jax.nn.dot_product_attention)(
        *(x.reshape(len(x), heads, -1) for x in (q, k, v))
    )
    assert np.allclose(ours(q, k, v, heads), theirs.reshape(5, 16), atol=1e-5)
    order = rng().permutation(7)
    assert np.allclose(ours(q, k[order], v[order], heads), ours(q, k, v, heads), atol=1e-5)
    assert np.isfinite(ours(1e4 * q, k, v, heads)).all()


def waves(*angles):
    return np.concatenate([f(a) for a in angles for f in (np.sin, np.cos)])


def test_encodings_follow_their_formulas():
    gamma, x = jax.jit(da.gamma_at, static_argnums=(1, 2)), np.array([0.3, 0.7])
    vaswani, n = np.array([1, 0.1, 0.01, 0.001]), np.arange(1, 5)
    for point, width, encoding, expected in [
        (x, 16, (("harmonics", 4), ("vaswani", 1)), waves(2 * PI * n * 0.3, vaswani * 0.7)),
        (x[:1], 16, (("cycles", 4),) * 2, np.r_[waves(2 * PI * n * 0.3), np.zeros(8)]),
        (x[:1], 5, (("waves", 3),), np.r_[waves(2 * PI * np.array([0.25, 3]) * 0.3), 0]),
        (np.array([2, 5]) / 31, 8, (("index", 32),), waves(69 * vaswani)),
    ]:
        assert np.allclose(gamma(point, width, encoding), expected, atol=1e-5)


def test_each_problem_has_the_papers_encodings():
    x, y = 2 / 31, 5 / 31  # node 69 of Poisson's grid
    slow, eight = 1e4 ** -(np.arange(4) / 4), 1e4 ** -(np.arange(8) / 8)
    whole = 2 * PI * np.arange(1, 5)
    for pde, loss, token, query in [
        ("dr", "data", waves(eight * x), waves(slow * x, slow * y)),
        ("dr", "physics", waves(eight * x), waves(slow * x, slow * y)),
        ("burgers", "data", np.r_[waves(whole * x), [0] * 8], waves(whole * x, slow * y)),
        ("poisson", "data", waves(eight * 69), waves(eight * 69)),
        ("poisson", "physics", waves(eight * 69), waves(whole * x, whole * y)),
    ]:
        problem = problem_of(pde, loss=loss, encoding="paper", max_cycles=4 + (pde == "burgers"))
        sensor = np.array([x, y][: problem.sensors.shape[1]])
        gamma = jax.jit(da.gamma_at, static_argnums=(1, 2))
        assert np.allclose(gamma(sensor, 16, problem.token_encoding), token, atol=1e-5)
        assert np.allclose(gamma(np.array([x, y]), 16, problem.query_encoding), query, atol=1e-5)


def test_the_aligned_encodings_match_tokens_to_queries_and_resolve_the_grid():
    def gamma(encoding, *point):
        return np.array(da.positional_encoding(jnp.array(point), 128, encoding))

    dr = problem_of("dr", preset="paper")
    token, query = gamma(dr.token_encoding, 0.3), gamma(dr.query_encoding, 0.3, 0.9)
    assert np.array_equal(token[:64], query[:64]) and not token[64:].any()
    poisson = problem_of("poisson", loss="physics", preset="paper")
    octaves = 2 * PI * np.array([1, 2, 4, 8, 16])  # the last turns by half a cycle between nodes
    expected = np.r_[waves(octaves * 0.2, octaves * 0.7), [0] * 108]
    assert np.allclose(gamma(poisson.query_encoding, 0.2, 0.7), expected, atol=1e-4)


def paper_model(**settings):
    config = da.configure(preset="paper", train_functions=8, **settings)
    problem = da.problem_for(config)
    train = da.Data(rng().normal(size=(8, len(problem.sensors), 1)))
    params = da.init_params(jax.random.key(0), config, problem)
    model = da.new_model(params, config, problem, train)
    return model, da.standardised(model, train)


def test_balanced_tokens_start_by_telling_where_they_are_without_a_common_offset():
    def position_and_offset(init):
        model, _ = paper_model(loss="physics", init=init)
        ((keys, _),) = da.encode(model, jnp.zeros((100, 1)))
        return keys.var(axis=0).mean(), (keys.mean(axis=0) ** 2).mean()

    (faint, large), (clear, small) = map(position_and_offset, ("plain", "balanced"))
    assert faint < 0.01 * large and clear > small


def test_balanced_values_amplify_no_rounding_error():  # a periodic γ is alike at 0 and 1
    problem = da.Problem([0, 1], [[0], [1]], (("harmonics", 2),), WAVES)
    before, after = (
        da.init_params(jax.random.key(0), da.configure(**TINY, init=init), problem)
        for init in ("plain", "balanced")
    )
    assert not np.array_equal(before["embed"][0]["w"], after["embed"][0]["w"])
    before, after = (params["token_ffn"][0]["w"] for params in (before, after))
    assert np.array_equal(before, after)


def test_balanced_values_keep_fast_waves_from_swamping_the_residual():
    def residual(init):  # u = 0 would give about 1
        model, data = paper_model(pde="poisson", loss="physics", functions=1, points=32, init=init)
        return loss(model, data, jax.random.key(0))[1]["residual"]

    loss = jax.jit(da.batch_loss)
    assert residual("balanced") < 3 and residual("plain") > 30


def test_the_paper_presets_parameters_grow_with_depth_as_the_papers_do():
    def count(depth):
        config = da.configure(preset="paper", depth=depth)
        return sum(x.size for x in jax.tree.leaves(shapes(config, problem_of("dr"))))

    assert round(count(8) / count(1), 1) == 2.9


def test_an_untrained_query_scores_highest_the_token_that_resembles_it():
    block = da.init_block(jax.random.key(0), 8)
    scores = np.array(block["q"] @ block["k"].T)  # between the unit vectors
    assert np.linalg.eigvalsh(scores + scores.T).min() > 0


def test_in_the_first_run_attention_has_under_half_the_error(capsys):
    da.first_run()
    dot_product, attention = (float(x.split()[-1]) for x in capsys.readouterr().out.splitlines())
    assert dot_product < 0.16 and attention < dot_product / 2


# The five variants ----------------------------------------------------------------------------

MODELS = [(1, 1), (2, 1), (2, 3), (3, 1), (4, 2), (5, 1)]  # variant, depth


def by_the_book(model, a, x):
    """The paper's equations once more, in NumPy, with loops and without the table of switches."""
    w, variant, problem = model.params, model.config.variant, model.problem

    def gelu(z):
        return z / 2 * (1 + np.tanh(np.sqrt(2 / PI) * (z + 0.044715 * z**3)))

    def two_layers(name, z):
        first, second = w[name]
        return gelu(z @ first["w"] + first["b"]) @ second["w"] + second["b"]

    def norm(weights, z):
        z = (z - z.mean(-1, keepdims=True)) / np.sqrt(z.var(-1, keepdims=True) + 1e-5)
        return weights["gain"] * z + weights["bias"]

    def attend(q, block, tokens):
        heads = []
        for head in slice(0, 4), slice(4, 8):
            scores = np.exp(q[:, head] @ (tokens @ block["k"])[:, head].T / np.sqrt(4))
            heads.append(scores / scores.sum(1, keepdims=True) @ (tokens @ block["v"])[:, head])
        return np.hstack(heads)

    def gamma(points, encoding):
        return np.array(jax.jit(jax.vmap(lambda x: da.gamma_at(x, 8, encoding)))(points))

    trunk = two_layers("trunk", 2 * x - 1)
    if variant == 1:
        return trunk @ two_layers("branch", a) + w["bias"]
    tokens = a[:, None] @ w["embed"][0]["w"] + w["embed"][0]["b"]
    if variant == 4:
        tokens = tokens + two_layers("branch", a)
    tokens = two_layers("token_ffn", tokens) + gamma(problem.sensors, problem.token_encoding)
    if variant in (3, 5):
        tokens = norm(
            w["self"]["norm"], tokens + attend(tokens @ w["self"]["q"], w["self"], tokens)
        )
    if variant == 3:
        return trunk @ tokens.mean(axis=0) + w["bias"]
    q = (trunk + gamma(x, problem.query_encoding)) @ w["cross"][0]["q"]
    z = q + attend(q, w["cross"][0], tokens)
    for block in w["cross"][1:]:
        z = z + attend(norm(block["norm"], z) @ block["q"], block, tokens)
    if (model.config.pde, model.config.loss) != ("poisson", "physics"):
        z = norm(w["readout_norm"], z)
    return two_layers("readout", z)[:, 0]


@pytest.mark.parametrize("variant, depth", MODELS)
def test_each_variant_is_the_papers_and_treats_points_one_by_one(variant, depth):
    model = untrained(variant=variant, depth=depth, heads=2)
    a, x = rng().normal(size=(1, 100)), rng().random((6, 2))
    u = da.predict(model, a, x)[0]
    assert np.allclose(u, by_the_book(model, a[0], x), atol=1e-4)
    draw = rng()
    for i, place in draw.integers(6, size=(20, 2)):  # any point, in any place among any others
        others = draw.random((6, 2))
        others[place] = x[i]
        assert da.predict(model, a, others)[0, place] == pytest.approx(u[i], abs=1e-6)


@pytest.mark.parametrize("variant", [2, 3, 5])
def test_permuting_the_sensors_with_their_positions_changes_nothing(variant):
    draw = rng()
    problem = da.Problem(draw.random((11, 2)), da.UNIT_SQUARE, WAVES * 2, WAVES * 2, 2)
    model, order = untrained(problem, variant=variant), draw.permutation(11)
    shuffled = replace(model, problem=replace(problem, sensors=problem.sensors[order]))
    a, x = draw.normal(size=(20, 11, 2)), draw.random((20, 5, 2))
    u = da.predict(model, a, x)
    assert np.allclose(da.predict(shuffled, a[:, order], x), u, atol=1e-4)
    assert not np.allclose(da.predict(model, a[:, order], x), u, atol=1e-2)


def count(**settings):
    return sum(x.size for x in jax.tree.leaves(untrained(**settings).params))


@pytest.mark.parametrize("variant, depth", MODELS)
def test_parameter_counts(variant, depth):
    p, m = 8, 100
    layer, block, norm = p * p + p, 3 * p * p, 2 * p
    trunk, branch, tokens = (2 * p + p) + layer, (m * p + p) + layer, 2 * p + 2 * layer
    cross = depth * (block + norm) + layer + p + 1
    rest = [branch + 1, tokens + cross, tokens + block + norm + 1, branch + tokens + cross]
    expected = trunk + [*rest, tokens + block + norm + cross][variant - 1]
    assert count(variant=variant, depth=depth) == expected
    assert count(variant=variant, depth=depth, loss="physics") == expected


def test_physics_informed_poisson_alone_omits_the_readout_norm():
    assert count(pde="poisson") - count(pde="poisson", loss="physics") == 2 * 8
    assert count(pde="burgers") == count(pde="burgers", loss="physics")
    model = untrained(pde="poisson", loss="physics", heads=2)
    a, x = rng().normal(size=(1, 1024)), rng().random((6, 2))
    assert np.allclose(da.predict(model, a, x)[0], by_the_book(model, a[0], x), atol=1e-4)


@pytest.mark.parametrize("variant", [1, 4])
def test_any_number_of_channels_and_coordinates(variant):
    waves, box = (("waves", 2),), np.array([[0, 0, 0], [1, 1, 1.0]])
    problem = da.Problem(da.unit_grid(7), box, waves, waves * 3, 2, 3)
    a, x = rng().normal(size=(2, 7, 2)), rng().random((2, 5, 3))
    u = da.predict(untrained(problem, variant=variant), a, x)
    assert u.shape == (2, 5, 3) and u.dtype == np.float64 and len(np.unique(u)) == u.size


# Derivatives, residuals and conditions --------------------------------------------------------


def test_derivatives_match_finite_differences(float64):
    model = jax.tree.map(np.float64, untrained(variant=5, depth=2))
    a, x, h = rng().normal(size=(100, 1)), np.array([0.3, 0.6]), 1e-4
    u, slopes, curvatures = jax.jit(lambda x: da.derivatives(da.solution(model, a), x))(x)
    ahead, behind = (da.apply(model, a, x + step * np.eye(2)) for step in (h, -h))
    assert np.allclose(slopes, (ahead - behind) / (2 * h), rtol=1e-4)
    assert np.allclose(curvatures, (ahead - 2 * u + behind) / h**2, rtol=1e-4)

    gradient = jax.jit(jax.grad(lambda a: da.apply(model, a, x[None]).sum()))(a)
    ahead, behind = (da.apply(model, a * (1 + step), np.array([x, x]))[0] for step in (h, -h))
    assert np.allclose(np.vdot(gradient, a), (ahead - behind) / (2 * h), rtol=1e-5)


def at(mismatch, u, a, points):
    a = jnp.asarray(a).reshape(-1, 1)
    return np.array(jax.jit(jax.vmap(lambda x: mismatch(lambda y: u(*y)[None], a, x)))(points))


def test_residuals_vanish_on_manufactured_solutions(float64):
    points = rng().random((20, 2))

    # dr: f may not depend on t. Take u = t + sin 3x, and the f that fits it at t = 1/2.
    x = np.linspace(0, 1, 100)
    f = 1 + 0.09 * np.sin(3 * x) - 0.01 * (0.5 + np.sin(3 * x)) ** 2
    halfway = points * [1, 0] + [0, 0.5]
    r = at(problem_of("dr").residual, lambda x, t: t + jnp.sin(3 * x), f, halfway)
    assert np.abs(r).max() < 1e-6

    def front(x, t):  # of height 0.1, moving at speed 0.3
        return 0.3 - 0.05 * jnp.tanh(0.05 * (x - 0.3 * t) / 0.02)

    assert np.abs(at(problem_of("burgers").residual, front, np.zeros(101), points)).max() < 1e-12

    x, y = da.unit_grid(32, 32).T
    f = -0.01 * (6 * x * y + 4)
    r = at(problem_of("poisson").residual, lambda x, y: x**3 * y + 2 * y**2, f, points)
    assert np.abs(r).max() < 1e-12


def residual_on_grid(problem, a, u, nodes):
    """The problem's own residual, given a gridded u through its fourth-order differences."""
    steps, (i, j), offsets = 1 / (np.array(u.shape) - 1), nodes.T, np.arange(-2, 3)[:, None]
    lines = np.array([u[i + offsets, j], u[i, j + offsets]])
    slopes = (np.array([1, -8, 0, 8, -1]) / 12 @ lines).T / steps
    curvatures = (np.array([-1, 16, -30, 16, -1]) / 12 @ lines).T / steps**2

    def residual(point, value, slope, curvature):
        def taylor(x):
            return (value + slope @ (x - point) + curvature @ (x - point) ** 2 / 2)[None]

        return problem.residual(taylor, jnp.reshape(a, (-1, 1)), point)

    r = jax.jit(jax.vmap(residual))(nodes * steps, u[i, j], slopes, curvatures)
    return np.sqrt(np.mean(np.square(r)))


def test_residuals_are_small_on_the_solvers_output(float64):
    nodes = rng().integers([2, 10], 98, size=(500, 2))  # t >= 0.1: the corners are not smooth
    f = solvers.random_smooth_field(rng(), 1)
    u = solvers.solve_diffusion_reaction(f)[0]
    assert residual_on_grid(problem_of("dr"), f, u, nodes) < 0.02 * np.mean(0.01 * u**2)

    u0 = solvers.random_periodic_field(rng(), 1)
    assert residual_on_grid(problem_of("burgers"), u0, solvers.solve_burgers(u0)[0], nodes) < 1e-4

    f = solvers.random_rough_field(rng(), 1)
    x, fine = np.linspace(0, 1, 32), np.linspace(0, 1, 8 * 31 + 1)
    u = solvers.solve_poisson(
        [RectBivariateSpline(x, x, f[0], kx=1, ky=1)(fine, fine)], resolution=2000
    )
    assert residual_on_grid(problem_of("poisson"), f, u[0], rng().integers(2, 247, (500, 2))) < 2e-2


def test_the_dr_residual_sees_the_solvers_spline(float64):
    f, points = solvers.random_smooth_field(rng(), 1)[0], rng().random((200, 2))
    seen = -at(problem_of("dr").residual, lambda x, t: 0 * x, f, points)[:, 0]
    assert distance(seen, CubicSpline(np.linspace(0, 1, 100), f)(points[:, 0])) < 1e-5


def test_conditions_look_at_the_right_places(float64):
    points, a = rng().random((200, 2)), np.linspace(0, 1, 101) ** 2

    def visited(pde, name):  # with u = x, and then u = y, a condition reports where it looks
        condition = problem_of(pde).conditions[name]
        return [at(condition, u, 0 * a, points)[:, 0] for u in (lambda x, y: x, lambda x, y: y)]

    for pde in "dr", "burgers":
        x, t = visited(pde, "initial")
        assert np.ptp(x) > 0.9 and not t.any()
    x, t = visited("dr", "boundary")
    assert set(x) == {0, 1} and np.ptp(t) > 0.9
    x, y = visited("poisson", "boundary")
    edges = [y[x == 0], y[x == 1], x[y == 0], x[y == 1]]
    assert sum(map(len, edges)) == 200 and min(map(np.ptp, edges)) > 0.8

    conditions = problem_of("burgers").conditions
    assert np.allclose(at(conditions["initial"], lambda x, t: x**2 + t, a, points), 0)
    jumps = at(conditions["periodic"], lambda x, t: t * x**2, a, points)
    assert np.allclose(jumps, points[:, 1:] * [1, 2])  # in u, and in u_x


# Sampling, losses and training ----------------------------------------------------------------


@pytest.mark.parametrize("loss", ["data", "physics"])
def test_the_encoder_runs_once_for_each_function(loss, monkeypatch):
    calls, encode = [], da.encode

    def counted(model, a):
        jax.debug.callback(calls.append, a)
        return encode(model, a)

    monkeypatch.setattr(da, "encode", counted)
    weighted = {} if loss == "data" else dict(condition_weight=7.0)
    model = untrained(loss=loss, variant=1, functions=3, **weighted)
    data = da.Data(rng().normal(size=(5, 100, 1)), rng().random((9, 2)), np.ones((5, 9, 1)))
    total, terms = jax.jit(lambda data: da.batch_loss(model, data, jax.random.key(0)))(data)
    jax.effects_barrier()
    assert len(calls) == 3
    weights = {"data": 1} if loss == "data" else {"residual": 1, "initial": 7, "boundary": 7}
    assert terms.keys() == weights.keys()
    assert total == pytest.approx(sum(weights[name] * terms[name] for name in terms))


def test_each_function_of_a_step_gets_points_of_its_own():
    seen = []

    def residual(u, a, point):
        jax.debug.callback(lambda x: seen.append(float(x)), point[0])
        return u(point)

    problem = da.Problem(da.unit_grid(3), da.UNIT_SQUARE, (), (), residual=residual)
    model = untrained(problem, variant=1, loss="physics", functions=3, points=4)
    jax.jit(da.batch_loss)(model, da.Data(np.ones((5, 3, 1))), jax.random.key(0))
    jax.effects_barrier()
    assert len(set(seen)) == 12


def test_the_data_term_is_the_mean_square_over_points_and_channels():
    model = untrained(da.Problem(da.unit_grid(3), da.UNIT_SQUARE, (), (), 1, 2), variant=1)
    a, x = rng().normal(size=(2, 3, 1)), rng().random((2, 5, 2))
    data = da.Data(a, x, da.predict(model, a, x) + [1, 3])
    assert jax.jit(da.batch_loss)(model, data, jax.random.key(0))[0] == pytest.approx(5)


@pytest.mark.parametrize("nothing", [0, 1e-15])
def test_a_reference_near_zero_borrows_the_mean_norm(nothing):
    reference = np.array([5.0, nothing, 7])[:, None, None] * np.full((100, 2), [0.1, 0])
    errors = da.relative_errors(reference + 0.2, reference)
    assert np.allclose(errors, [[2 / 5, 2], [2 / 4, 2], [2 / 7, 2]])


@pytest.mark.parametrize("points", [1, 2, 3, 10])
def test_with_few_points_the_score_is_still_near_that_of_the_whole_set(points):
    reference, noise = rng().normal(size=(2, 5000, points, 1))
    assert 0.007 < da.relative_errors(reference + 0.01 * noise, reference).mean() < 0.014


def test_the_physics_terms_are_mean_squares_over_the_whole_box():
    box = np.array([[1.0, 0], [3, 1]])  # the means of x² and t² are 13/3 and 1/3
    mismatches = dict(residual=lambda u, a, x: x[:1], conditions={"edge": lambda u, a, x: x[1:]})
    problem = da.Problem(da.unit_grid(3), box, (), (), **mismatches)
    model = untrained(problem, variant=1, loss="physics", points=20_000)
    model = replace(model, x_scale=da.Scale((1.0, 0.0), (2.0, 1.0)))
    _, terms = jax.jit(da.batch_loss)(model, da.Data(np.ones((1, 3, 1))), jax.random.key(0))
    assert [terms["residual"], terms["edge"]] == pytest.approx([13 / 3, 1 / 3], rel=0.05)


def test_the_rate_warms_up_then_falls_on_a_parabola():
    optimizer = da.make_optimizer(peak_rate=0.1, steps=1000, adam=True)

    def step(state, _):  # with a steady gradient, Adam's update is its rate
        return optimizer.update(jnp.array(-0.5), state)[::-1]

    _, rates = jax.lax.scan(step, optimizer.init(jnp.array(0.0)), length=1000)
    assert np.allclose(rates[np.array([0, 20, 500, 999])], [0.0025, 0.096, 0.025, 0], atol=2e-4)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_muons_update_is_the_one_that_the_docs_give(backend, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: backend)
        optimizer, m = da.optimizer_for(da.Config(), (1.0, 10)), 0
    gradients = 0.1 * rng().normal(size=(3, 2, 4)).astype(np.float32)
    moments = optimizer.init(gradients[0])
    program = str(jax.make_jaxpr(optimizer.update)(gradients[0], moments, gradients[0]))
    assert ("scan" in program) == (backend == "cpu")  # a GPU gets no loop
    for k, g in enumerate(gradients, 1):
        update, moments = jax.jit(optimizer.update)(g, moments, g)
        m = 0.98 * m + 0.02 * g
        x = 0.98 * m / (1 - 0.98 ** (k + 1)) + 0.02 * g / (1 - 0.98**k)
        x /= np.linalg.norm(x)
        for _ in range(5):
            x = 3.4445 * x - 4.775 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
        assert np.allclose(update, -((1 - (k - 0.5) / 10) ** 2) * 2**0.5 * x, atol=1e-4)


@pytest.mark.parametrize("pde", da.BENCHMARKS)
def test_held_out_inputs_are_fixed_and_apart(pde):
    one = da.benchmark(da.configure(pde=pde, train_functions=3))
    config = da.configure(pde=pde, variant=5, loss="physics", preset="paper")
    other, validation = da.benchmark(config), da.benchmark(config, validation=True)
    assert len(one.test.inputs) == 200 and np.array_equal(one.test.inputs, other.test.inputs)
    assert other.train.values is None
    sizes = np.linalg.norm(one.test.values, axis=1)  # none borrows a norm: the score is the paper's
    assert np.allclose(da.relative_errors(one.test.values * 1.5, one.test.values), 0.5)
    assert sizes.min() > 0.1 * sizes.mean()
    everything = np.concatenate([other.train.inputs, other.test.inputs, validation.test.inputs])
    assert len(np.unique(everything[:, 5].round(12))) == len(everything)


def test_a_data_set_pairs_each_value_with_its_point():  # Burgers' u at t = 0 is its input
    inputs, points, values = da.data_set("burgers", 0, 2)
    assert np.allclose(values[:, points[:, 1] == 0], inputs)


def test_presets_are_shared_by_the_variants_and_paper_keeps_the_protocol():
    for preset, pde, loss in product(da.PRESETS, da.BENCHMARKS, ["data", "physics"]):
        configs = [da.configure(preset=preset, pde=pde, loss=loss, variant=v) for v in da.VARIANTS]
        assert len({replace(config, variant=1) for config in configs}) == 1
        if preset != "cpu":
            c = configs[0]
            assert (c.placement, c.init, c.boundary) == ("both", "balanced", "soft")
            assert (c.encoding, c.optimizer, c.condition_weight) == ("aligned", "adam", 1)


def same_parameters(one, other):
    return all(map(np.array_equal, jax.tree.leaves(one), jax.tree.leaves(other)))


def test_physics_training_never_reads_a_solution():
    task = da.benchmark(da.configure(**TINY))
    spoiled = task._replace(train=task.train._replace(values=np.nan * task.train.values))
    config = da.configure(**TINY, variant=1, loss="physics")
    with_nan = da.run(
        config, task=spoiled._replace(test=task.test._replace(values=-task.test.values))
    )
    assert same_parameters(da.run(config, task=task)[0], with_nan[0])


def test_the_defaults_that_a_reader_sees_are_those_that_run():
    assert da.Config() == da.configure()


def test_a_short_run_lowers_the_error_several_times_over():
    config = da.configure(width=16, functions=4, train_functions=200, steps=2000, optimizer="muon")
    model, result = da.run(config)
    job = jobs.plan(da, config)
    start, test = job.model, job.test
    before = distance(da.predict(start, test.inputs[:20], test.points), test.values[:20])
    assert result["error_mean"] < min(0.1, before / 10)
    first = distance(da.predict(model, test.inputs[:1], test.points), test.values[:1])
    assert result["errors"][0] == pytest.approx(first)


# The finish -----------------------------------------------------------------------------------


def test_a_gauss_newton_step_is_the_solution_nearest_its_guess_or_else_nothing(float64):
    jacobian, r, guess = (rng().normal(size=shape) for shape in [(4, 9), 4, 9])
    phi = jax.jit(da.gauss_newton)(jacobian, r, guess, 1e-12)
    columns = (jacobian**2).mean(axis=0)
    d = np.diag((columns / columns.mean() + 1e-3) ** -0.25)  # nearest, with weights in these units
    assert np.allclose(phi, guess + d @ np.linalg.pinv(jacobian @ d) @ (r - jacobian @ guess))
    for broken in 0 * jacobian, np.inf * jacobian:
        assert not jax.jit(da.gauss_newton)(broken, r, guess, 1e-12).any()


def test_a_few_large_and_nearly_equal_rows_do_not_break_the_factorisation():
    jacobian = rng().normal(size=(512, 600)).astype(np.float32)
    jacobian[:4] = 1e3 * jacobian[0] * np.array([[1], [1.1], [1.3], [1.7]])
    r = jacobian @ np.ones(600, np.float32)
    phi = jax.jit(da.gauss_newton)(jacobian, r, np.zeros(600, np.float32), da.Config.damping)
    assert np.linalg.norm(jacobian @ phi - r) < 0.01 * np.linalg.norm(r)


@pytest.mark.parametrize("loss, variant", [("data", 5), ("physics", 1)])
def test_the_finish_linearises_the_mismatches_that_the_loss_squares(loss, variant, monkeypatch):
    problem = da.Problem(da.unit_grid(3), da.UNIT_SQUARE, WAVES, WAVES, 1, 2)
    problem = replace(problem, residual=lambda u, a, x: u(x) * x - a[0])
    sizes = dict(points=2000, finish_points=200, finish_functions=4, optimizer="gauss-newton")
    sizes["steps"] = 100
    model = untrained(problem, variant=variant, loss=loss, **sizes)
    data = jax.device_put(da.Data(*(rng().random(n) for n in [(1, 3, 1), (9, 2), (1, 9, 2)])))
    key, seen = jax.random.key(0), []
    monkeypatch.setattr(da, "gauss_newton", lambda j, r, guess, _: seen.append((r, j)) or guess)
    monkeypatch.setattr(da, "CANDIDATES", 1)  # picking leans to large mismatches on purpose

    @jax.jit
    def both(model):
        def loss(moving):
            return da.batch_loss(replace(model, params=model.params | moving), data, key)[0]

        da.finishing_step(da.begin_finish(da.State(model, None)), data, key)
        value, gradient = jax.value_and_grad(loss)(da.movable(model))
        return value, ravel_pytree(gradient)[0], *seen[0]

    value, gradient, r, jacobian = jax.device_get(both(model))
    assert r @ r == pytest.approx(value, rel=0.1) and distance(2 * r @ jacobian, gradient) < 0.1


def test_points_are_picked_by_the_size_of_their_mismatch():
    def mismatch(function, point):  # 1 at half of the points, and else 0
        return 1.0 * jax.random.bernoulli(point)

    @jax.jit
    def mean_of_picked(key):
        return jax.vmap(mismatch)(None, da.picked(mismatch, jnp.arange(5000), key, 1)[:, 0]).mean()

    large = np.arange(5)  # of a function's four candidates
    chance = 1.15 * large / (1.15 * large + 0.15 * (4 - large))
    assert mean_of_picked(jax.random.key(0)) == pytest.approx(
        chance @ [1, 4, 6, 4, 1] / 16, abs=0.02
    )


def waves_task(noise=0.0):
    """Two output channels, each a sum of waves whose sizes are the readings."""
    draw, x = rng(), da.unit_grid(24)
    a = draw.normal(size=(120, 3))
    u = np.stack([a @ f([[2], [4], [6]] * x.T) for f in (np.sin, np.cos)], axis=-1)
    noisy = u[:100] + noise * draw.normal(size=u[:100].shape)
    problem = da.Problem(da.unit_grid(3), x[::23], WAVES, WAVES, 1, 2)
    return da.Task(problem, da.Data(a[:100], x, noisy), da.Data(a[100:], x, u[100:]))


FINISH = dict(variant=1, width=16, layers=2, points=8, steps=500, learning_rate=0.02)
FINISH |= dict(finish_share=0.4, finish_functions=16, finish_points=4)


def muon_alone(task, steps):
    settings = {name: x for name, x in FINISH.items() if not name.startswith("finish")}
    shared = {name: getattr(da.Config, name) for name in ("heads", "max_cycles")}
    config = da.configure(**settings | shared | dict(steps=steps, optimizer="muon"))
    return da.run(config, task=task)[1]["error_mean"]


@pytest.mark.parametrize("noise", [0, 0.5])
def test_a_run_resumes_exactly_in_each_phase(noise, tmp_path, monkeypatch):
    task, config, save = waves_task(noise), da.configure(**FINISH), checkpoints.save
    _, result = da.run(config, task=task, checkpoint=tmp_path / "whole.npz")
    if noise:  # the finish has nothing to gain
        assert result["finish"]["muon_from_step"] == 360
        assert result["error_mean"] < 1.2 * muon_alone(task, 2000)
    else:
        assert result["finish"]["gain"] > 10 and not result["finish"]["muon_from_step"]
        assert result["error_mean"] < muon_alone(task, 300) / 3

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "save", save_and_stop)
    job = jobs.plan(da, config, task)
    for step in 195, 300, 390, 500:  # Muon, the switch, past it, the end
        with pytest.raises(KeyboardInterrupt):
            da.support().train_seed(job, 0, tmp_path / "broken.npz", every=195)
        assert np.load(tmp_path / "broken.npz")["state/step"] == step
    whole, broken = (dict(np.load(tmp_path / f"{name}.npz")) for name in ("whole", "broken"))
    assert same_parameters(whole | {"meta": 0}, broken | {"meta": 0})
    figure = da.draw(*da.support().train_seed(job, 0, tmp_path / "broken.npz", every=195))
    assert [300, 300] in [list(line.get_xdata()) for axes in figure.axes for line in axes.lines]


def test_an_exact_boundary_holds_after_loading_and_training_further(tmp_path):
    cell = dict(pde="poisson", loss="physics")
    assert da.configure(**cell).boundary == "exact"
    assert da.configure(**cell, optimizer="muon").boundary == "soft"
    assert da.configure(**cell, preset="paper").boundary == "soft"
    with pytest.raises(ValueError, match="as poisson does"):
        da.run(da.configure(boundary="exact"))
    config = da.configure(**TINY | cell, variant=1, boundary="exact")
    model, result = da.run(config, checkpoint=tmp_path / "exact.npz")
    loaded = da.load(tmp_path / "exact.npz")
    further, _ = da.run(da.configure(**TINY, pde="poisson"), start=loaded)
    a, x, _ = result["example"]
    edge = ((x == 0) | (x == 1)).any(axis=1)
    assert np.allclose(da.predict(loaded, a, x), da.predict(model, a, x))
    for u in (da.predict(each, a, x)[0] for each in (loaded, further)):
        assert not u[edge].any() and u[~edge].all()


@pytest.mark.parametrize(
    "step, cause", [(1.0, "the loss rose"), (0.0, "factorisations have failed")]
)
def test_a_finish_that_fails_gives_its_time_to_muon(step, cause, capsys, monkeypatch):
    monkeypatch.setattr(da, "gauss_newton", lambda jacobian, r, guess, damping: guess + step)
    _, result = da.run(da.configure(**FINISH), task=waves_task())
    printed, record = capsys.readouterr().out, result["finish"]
    assert cause in printed and "Muon takes its remaining time" in printed
    assert (record["setbacks"], record["failed_factorisations"]) == (3, 0 if step else 60)
    assert result["error_mean"] < muon_alone(waves_task(), 300) / 1.5


def test_after_one_bad_stretch_the_finish_goes_back_and_recovers(monkeypatch):
    solve = da.gauss_newton

    def unstable(jacobian, r, guess, damping):  # until it is damped more
        return jnp.where(damping < 1e-5, 1.0, solve(jacobian, r, guess, damping))

    monkeypatch.setattr(da, "gauss_newton", unstable)
    record = da.run(da.configure(**FINISH), task=waves_task())[1]["finish"]
    assert record["setbacks"] == 1 and record["gain"] > 10 and not record["muon_from_step"]


def test_the_finish_may_not_ruin_a_few_functions_for_the_rest(monkeypatch):
    """The typical loss halves at each judgement, while the plain mean creeps up."""

    def held_back_loss(model, data, key):
        (stage,) = model.params["bias"]
        return 0.5**stage, 1.3**stage

    monkeypatch.setattr(da, "held_back_loss", held_back_loss)
    model = untrained(variant=1, optimizer="gauss-newton", steps=100, finish_share=1.0)
    model = replace(model, params=model.params | {"bias": jnp.zeros(1)})
    memory = da.Finish(None, jnp.ones(1), model)
    for stage, step in (1, 10), (2, 20), (3, 30), (4, 100):
        trial = replace(model, params=model.params | {"bias": jnp.array([stage])})
        kept, memory, _ = da.judged(da.State(trial, memory, step), None, None)
        assert kept.params["bias"] == min(stage, 2)  # 1.3³ is the first past 2
    assert memory.setbacks == 1


@pytest.mark.parametrize(
    "variant, sensors, moves", [(1, 300, True), (4, 100, True), (4, 300, False)]
)
def test_the_finish_moves_a_branch_unless_it_feeds_many_tokens(variant, sensors, moves):
    problem = da.Problem(da.unit_grid(sensors), da.UNIT_SQUARE, WAVES, WAVES)
    assert ("branch" in da.movable(untrained(problem, variant=variant))) == moves


def test_any_steps_are_shared_between_the_phases():
    shares = [da.descent_steps(da.configure(steps=n, finish_share=0.2)) for n in (1, 4, 5, 99)]
    assert shares == [1, 4, 4, 80]
