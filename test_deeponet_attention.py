"""Facts about the method and its solvers. They need only the two files."""

from dataclasses import replace
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.interpolate import CubicSpline, RectBivariateSpline
from scipy.special import ive

import deeponet_attention as da
import solvers

PI = np.pi
TINY = dict(width=8, layers=2, functions=2, points=8, train_functions=8, steps=6, optimizer="adam")
WAVES = (("waves", 2),)


def rng():
    return np.random.default_rng(0)


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def pde_of(name, **settings):
    return da.pde_for(da.configure(pde=name, **settings))


def random_params(config, pde, c_a=1, c_u=1):
    """NumPy draws them, since JAX would compile for each shape."""
    shapes, draw = jax.eval_shape(lambda: da.init_params(config, pde, 0, c_a, c_u)), rng().normal
    return jax.tree.map(lambda x: np.float32(draw(0, 0.5, x.shape)), shapes)


def predictor(config, pde):
    """(params, a, points) -> u, as the command computes it."""
    operator = da.operator_for(config, pde, da.Scales())
    return jax.jit(lambda params, a, x: jax.vmap(operator(params, a))(x))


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
    assert max(map(distance, solve(a), refined, strict=True)) < 1e-5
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
    slow, whole = 1e4 ** -(np.arange(8) / 8), 2 * PI * np.arange(1, 5)
    periodic = waves(np.tile(whole, 2) * x)
    for name, loss, token, query in [
        ("dr", "data", waves(slow * x), waves(slow * x) + waves(slow * y)),
        ("dr", "physics", waves(slow * x), waves(slow * x) + waves(slow * y)),
        ("burgers", "data", periodic, periodic + waves(slow * y)),
        ("poisson", "data", waves(slow * 69), waves(slow * 69)),
        ("poisson", "physics", waves(slow * 69), waves(whole * x, whole * y)),
    ]:
        pde = pde_of(name, loss=loss, preset="paper", max_cycles=4 + (name == "burgers"))
        gamma = jax.jit(partial(da.gamma_at, summed=pde.summed), static_argnums=(1, 2))
        sensor = np.array([x, y][: pde.sensors.shape[1]])
        assert np.allclose(gamma(sensor, 16, pde.token_encoding), token, atol=1e-5)
        assert np.allclose(gamma(np.array([x, y]), 16, pde.query_encoding), query, atol=1e-5)


def test_glorot_weights_have_their_variance_and_no_biases():
    params = da.init_params(da.configure(preset="paper", variant=4, depth=2), pde_of("dr"), 0)
    for path, x in jax.tree.leaves_with_path(params):
        if x.size > 4000:
            assert x.var() == pytest.approx(2 / sum(x.shape), rel=0.1)
        if x.ndim == 1:
            assert (x == (path[-1].key == "gain")).all()
    assert not np.allclose(params["cross"][0]["q"], params["cross"][0]["k"])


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


def by_the_book(config, pde, w, a, x):
    """The paper's equations once more, in NumPy, with loops and without the table of switches."""

    def gelu(z):
        return z / 2 * (1 + np.tanh(np.sqrt(2 / PI) * (z + 0.044715 * z**3)))

    def two_layers(layers, z, activation=gelu):
        first, second = layers
        return activation(z @ first["w"] + first["b"]) @ second["w"] + second["b"]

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
        return np.array(
            jax.jit(jax.vmap(lambda x: da.gamma_at(x, 8, encoding, pde.summed)))(points)
        )

    variant, activation = config.variant, {"gelu": gelu, "tanh": np.tanh}[config.activation]
    trunk = two_layers(w["trunk"], {"centred": 2 * x - 1, "raw": x}[config.trunk_input], activation)
    if variant == 1:
        return trunk @ two_layers(w["branch"], a, activation) + w["bias"]
    tokens, positions = (
        a[:, None] @ w["embed"][0]["w"] + w["embed"][0]["b"],
        gamma(pde.sensors, pde.token_encoding),
    )
    if variant == 4:
        tokens = tokens + two_layers(w["branch"], a, activation)
    tokens = {
        "before": two_layers(w["token_ffn"], tokens + positions),
        "after": two_layers(w["token_ffn"], tokens) + positions,
        "both": two_layers(w["token_ffn"], tokens + positions) + positions,
    }[config.placement]
    if variant in (3, 5):
        block = w["self"]
        tokens = norm(block["norm"], tokens + attend(tokens @ block["q"], block, tokens))
    if variant == 3:
        return trunk @ tokens.mean(axis=0) + w["bias"]
    q = (trunk + gamma(x, pde.query_encoding)) @ w["cross"][0]["q"]
    z = q + attend(q, w["cross"][0], tokens)
    assert len(w["cross"]) == config.depth
    for block in w["cross"][1:]:
        z = z + two_layers(block["ffn"], norm(block["ffn_norm"], z))
        z = z + attend(norm(block["norm"], z) @ block["q"], block, tokens)
    if (config.pde, config.loss) != ("poisson", "physics"):
        z = norm(w["readout_norm"], z)
    return two_layers(w["readout"], z)[:, 0]


@pytest.mark.parametrize(
    "settings",
    [dict(variant=v, depth=n, preset=name) for v, n in MODELS for name in ("cpu", "paper")]
    + [dict(variant=4, placement="both"), dict(pde="poisson", loss="physics", preset="paper")]
    + [dict(pde="poisson", variant=5)],  # with so many sensors, self-attention goes in chunks
    ids=str,
)
def test_each_variant_is_the_papers_and_treats_points_one_by_one(settings):
    config = da.configure(**TINY, **settings, heads=2)
    pde = da.pde_for(config)
    params, predict = random_params(config, pde), predictor(config, pde)
    a, x = rng().normal(size=(len(pde.sensors), 1)), rng().random((6, 2))
    u = np.array(predict(params, a, x))[:, 0]
    assert np.allclose(u, by_the_book(config, pde, params, a[:, 0], x), atol=1e-4)
    draw = rng()
    for i, place in draw.integers(6, size=(20, 2)):  # any point, in any place among any others
        others = draw.random((6, 2))
        others[place] = x[i]
        assert abs(predict(params, a, others)[place, 0] - u[i]) < 1e-6


def test_a_head_in_chunks_has_the_same_values_and_gradients():
    q, k, v, cotangent = rng().normal(size=(4, 261, 4)).astype("float32")  # two chunks, and a rest

    def value_and_gradients(head):
        value, pull_back = jax.vjp(head, q, k, v)
        return jnp.array([value, *pull_back(cotangent)])

    whole = jax.jit(partial(value_and_gradients, da.one_head))()
    chunked = jax.jit(partial(value_and_gradients, partial(da.in_chunks, da.one_head)))()
    assert np.allclose(chunked, whole, atol=1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU takes all queries at once")
def test_self_attention_over_many_sensors_never_stores_all_its_scores():
    block, m = da.init_block(jax.random.key(0), 4), 2048
    gradient = jax.jit(jax.grad(lambda tokens: da.self_attention(block, tokens, 1)[0, 0]))
    memory = gradient.lower(jnp.zeros((m, 4))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < m * m  # the scores alone would take four times that


@pytest.mark.parametrize("variant, depth", MODELS)
def test_the_whole_models_are_what_the_command_trains(variant, depth):
    config, pde = da.configure(**TINY, variant=variant, depth=depth), pde_of("dr")
    params, a, x = random_params(config, pde), rng().normal(size=(100, 1)), rng().random((3, 2))
    settings = dict(sensors=pde.sensors, heads=config.heads, encoding=pde.query_encoding)
    whole = da.deeponet if variant == 1 else partial(da.attention_deeponet, **settings)
    u = jax.jit(jax.vmap(whole, (None, None, 0)))(params, a, x)
    assert np.allclose(u, predictor(config, pde)(params, a, x), atol=1e-5)
    for points in x, x[:2], x[:1]:
        with pytest.raises(ValueError, match="vmap"):
            jax.eval_shape(whole, params, a, points)


@pytest.mark.parametrize("variant", [2, 3, 5])
def test_permuting_the_sensors_with_their_positions_changes_nothing(variant):
    draw, config = rng(), da.configure(**TINY, variant=variant)
    params, order = random_params(config, pde_of("dr"), c_a=2), draw.permutation(11)
    a, x, sensors = draw.normal(size=(11, 2)), draw.random(2), draw.random((11, 2))
    u = partial(jax.jit(da.attention_deeponet), params)
    assert np.allclose(u(a[order], x, sensors[order]), u(a, x, sensors), atol=1e-4)
    assert not np.allclose(u(a[order], x, sensors), u(a, x, sensors), atol=1e-3)
    with pytest.raises(ValueError, match="one function at 11 sensors"):
        u(a[:1], x, sensors)


def count(**settings):
    config = da.configure(**TINY | settings)
    return optax.tree.size(random_params(config, da.pde_for(config)))


@pytest.mark.parametrize("variant, depth", MODELS)
def test_parameter_counts(variant, depth):
    p, m = 8, 100
    layer, block, norm = p * p + p, 3 * p * p, 2 * p
    trunk, branch, tokens = (2 * p + p) + layer, (m * p + p) + layer, 2 * p + 2 * layer
    cross = depth * (block + norm) + (depth - 1) * (2 * layer + norm) + layer + p + 1
    rest = [branch + 1, tokens + cross, tokens + block + norm + 1, branch + tokens + cross]
    expected = trunk + [*rest, tokens + block + norm + cross][variant - 1]
    assert count(variant=variant, depth=depth) == expected
    assert count(variant=variant, depth=depth, loss="physics") == expected


def test_physics_informed_poisson_alone_omits_the_readout_norm():
    assert count(pde="poisson") - count(pde="poisson", loss="physics") == 2 * 8
    assert count(pde="burgers") == count(pde="burgers", loss="physics")


@pytest.mark.parametrize("variant", [1, 4])
def test_any_number_of_channels_and_coordinates(variant):
    params = da.init_variant(jax.random.key(0), da.VARIANTS[variant], 7, 3, 6, c_a=2, c_u=3)
    a, x = rng().normal(size=(7, 2)), rng().random(3)
    u = jax.jit(da.attention_deeponet)(params, a, x, da.unit_grid(7))
    assert u.shape == (3,) and len(np.unique(u)) == 3


# Derivatives, residuals and conditions --------------------------------------------------------


def test_derivatives_are_grad_of_grad_and_match_finite_differences(float64):
    config, pde = da.configure(**TINY, variant=5, depth=2), pde_of("dr")
    params = jax.tree.map(np.float64, random_params(config, pde))
    a, x, h = rng().normal(size=(100, 1)), np.array([0.3, 0.6]), 1e-4
    field = da.operator_for(config, pde, da.Scales(0.1, 2.0, 3.0, 0.5))(params, a)
    u, slopes, curvatures = jax.jit(partial(da.derivatives, field))(x)
    ahead, behind = (jax.jit(jax.vmap(field))(x + step * np.eye(2)) for step in (h, -h))
    assert np.allclose(slopes, (ahead - behind) / (2 * h), rtol=1e-4)
    assert np.allclose(curvatures, (ahead - 2 * u + behind) / h**2, rtol=1e-4)
    assert np.allclose(np.ravel(curvatures), np.diag(jax.jit(jax.hessian(field))(x)[0]))


def at(mismatch, u, a, points):
    a = jnp.asarray(a).reshape(-1, 1)
    return np.array(jax.jit(jax.vmap(lambda x: mismatch(lambda y: u(*y)[None], a, x)))(points))


def test_residuals_vanish_on_manufactured_solutions(float64):
    points = rng().random((20, 2))

    # dr: f may not depend on t. Take u = t + sin 3x, and the f that fits it at t = 1/2.
    x = np.linspace(0, 1, 100)
    f = 1 + 0.09 * np.sin(3 * x) - 0.01 * (0.5 + np.sin(3 * x)) ** 2
    halfway = points * [1, 0] + [0, 0.5]
    r = at(pde_of("dr").residual, lambda x, t: t + jnp.sin(3 * x), f, halfway)
    assert np.abs(r).max() < 1e-6

    def front(x, t):  # of height 0.1, moving at speed 0.3
        return 0.3 - 0.05 * jnp.tanh(0.05 * (x - 0.3 * t) / 0.02)

    assert np.abs(at(pde_of("burgers").residual, front, np.zeros(101), points)).max() < 1e-12

    x, y = da.unit_grid(32, 32).T
    f = -0.01 * (6 * x * y + 4)
    r = at(pde_of("poisson").residual, lambda x, y: x**3 * y + 2 * y**2, f, points)
    assert np.abs(r).max() < 1e-12


def residual_on_grid(pde, a, u, nodes):
    """The problem's own residual, given a gridded u through its fourth-order differences."""
    steps, (i, j), offsets = 1 / (np.array(u.shape) - 1), nodes.T, np.arange(-2, 3)[:, None]
    lines = np.array([u[i + offsets, j], u[i, j + offsets]])
    slopes = (np.array([1, -8, 0, 8, -1]) / 12 @ lines).T / steps
    curvatures = (np.array([-1, 16, -30, 16, -1]) / 12 @ lines).T / steps**2

    def residual(point, value, slope, curvature):
        def taylor(x):
            return (value + slope @ (x - point) + curvature @ (x - point) ** 2 / 2)[None]

        return pde.residual(taylor, jnp.reshape(a, (-1, 1)), point)

    r = jax.jit(jax.vmap(residual))(nodes * steps, u[i, j], slopes, curvatures)
    return np.sqrt(np.mean(np.square(r)))


def test_residuals_are_small_on_the_solvers_output(float64):
    nodes = rng().integers([2, 10], 98, size=(500, 2))  # t >= 0.1: the corners are not smooth
    f = solvers.random_smooth_field(rng(), 1)
    u = solvers.solve_diffusion_reaction(f)[0]
    assert residual_on_grid(pde_of("dr"), f, u, nodes) < 0.02 * np.mean(0.01 * u**2)

    u0 = solvers.random_periodic_field(rng(), 1)
    assert residual_on_grid(pde_of("burgers"), u0, solvers.solve_burgers(u0)[0], nodes) < 1e-4

    f = solvers.random_rough_field(rng(), 1)
    x, fine = np.linspace(0, 1, 32), np.linspace(0, 1, 8 * 31 + 1)
    u = solvers.solve_poisson(
        [RectBivariateSpline(x, x, f[0], kx=1, ky=1)(fine, fine)], resolution=2000
    )
    assert residual_on_grid(pde_of("poisson"), f, u[0], rng().integers(2, 247, (500, 2))) < 2e-2


def test_the_dr_residual_sees_the_solvers_spline(float64):
    f, points = solvers.random_smooth_field(rng(), 1)[0], rng().random((200, 2))
    seen = -at(pde_of("dr").residual, lambda x, t: 0 * x, f, points)[:, 0]
    assert distance(seen, CubicSpline(np.linspace(0, 1, 100), f)(points[:, 0])) < 1e-5


def test_conditions_look_at_the_right_places(float64):
    points, a = rng().random((200, 2)), np.linspace(0, 1, 101) ** 2

    def visited(pde, name):  # with u = x, and then u = y, a condition reports where it looks
        condition = pde_of(pde).conditions[name]
        return [at(condition, u, 0 * a, points)[:, 0] for u in (lambda x, y: x, lambda x, y: y)]

    for pde in "dr", "burgers":
        x, t = visited(pde, "initial")
        assert np.ptp(x) > 0.9 and not t.any()
    x, t = visited("dr", "boundary")
    assert set(x) == {0, 1} and np.ptp(t) > 0.9
    x, y = visited("poisson", "boundary")
    edges = [y[x == 0], y[x == 1], x[y == 0], x[y == 1]]
    assert sum(map(len, edges)) == 200 and min(map(np.ptp, edges)) > 0.8

    conditions = pde_of("burgers").conditions
    assert np.allclose(at(conditions["initial"], lambda x, t: x**2 + t, a, points), 0)
    jumps = at(conditions["periodic"], lambda x, t: t * x**2, a, points)
    assert np.allclose(jumps, points[:, 1:] * [1, 2])  # in u, and in u_x


# The operator and the losses ------------------------------------------------------------------


def test_the_operator_standardises_a_and_restores_u():
    config, pde = da.configure(**TINY, variant=1), pde_of("dr")
    params, a, x = random_params(config, pde), rng().normal(size=(100, 1)), rng().random(2)
    u = da.operator_for(config, pde, da.Scales(300, 2, 10, 5))(params, 300 + 2 * a)(x)
    assert np.allclose(u, 10 + 5 * da.deeponet(params, a, x), atol=1e-4)


def test_physics_training_never_reads_a_solution():
    config, pde = da.configure(**TINY, variant=1, loss="physics"), pde_of("dr")

    def trained(data):
        trainer = da.Trainer(config, pde, da.measure_scales(pde, data, physics=True))
        *_, (state, _) = trainer.start(trainer.first_state(random_params(config, pde)), data, 0)
        return state.params

    solved = da.data_set("dr", 0, 8)
    assert same_parameters(trained(solved), trained(solved._replace(values=np.nan * solved.values)))
    assert da.data_sets(config)[0].values is None


@pytest.mark.parametrize("loss", ["data", "physics"])
def test_the_encoder_runs_once_for_each_function(loss, monkeypatch):
    calls, encode = [], da.encode

    def counted(params, a, *rest, **options):
        jax.debug.callback(calls.append, a)
        return encode(params, a, *rest, **options)

    monkeypatch.setattr(da, "encode", counted)
    config, pde = da.configure(**TINY | dict(loss=loss, variant=1, functions=3)), pde_of("dr")
    data = da.Data(rng().normal(size=(5, 100, 1)), rng().random((9, 2)), np.ones((5, 9, 1)))
    loss_of = jax.jit(da.loss_for(config, pde, da.Scales()))
    terms = loss_of(random_params(config, pde), data, jax.random.key(0))
    jax.effects_barrier()
    assert len(calls) == 3
    assert terms.keys() == ({"data"} if loss == "data" else {"residual", "initial", "boundary"})


def as_it_is(params, a):  # an operator, whose u is the point itself
    return lambda x: x


def test_each_function_of_a_step_gets_points_of_its_own():
    seen = []

    def residual(u, a, point):
        jax.debug.callback(lambda x: seen.append(float(x)), point[0])
        return u(point)

    loss = da.physics_loss(as_it_is, residual, {}, d=2, functions=3, points=4)
    jax.jit(loss)(None, da.Data(np.ones((5, 3, 1))), jax.random.key(0))
    jax.effects_barrier()
    assert len(set(seen)) == 12


def test_the_data_term_is_the_standardised_mean_square_over_points_and_channels():
    x = rng().random((2, 5, 2))
    loss, data = da.data_loss(as_it_is, 2, 8, u_std=2), da.Data(np.ones((2, 3, 1)), x, x + [2, 6])
    assert jax.jit(loss)(None, data, jax.random.key(0))["data"] == pytest.approx(5)


def test_the_physics_terms_are_mean_squares_over_the_whole_square():
    edge = {"edge": lambda u, a, x: [u(x)[1], 1.0]}
    loss = da.physics_loss(as_it_is, lambda u, a, x: 1 + 2 * u(x)[0], edge, 2, 1, 20_000)
    terms = jax.jit(loss)(None, da.Data(np.ones((1, 3, 1))), jax.random.key(0))
    assert [terms["residual"], terms["edge"]] == pytest.approx([13 / 3, 4 / 3], rel=0.05)


def test_the_score_is_each_functions_own_relative_error():
    reference = np.array([1e-6, 1, 1e3])[:, None, None] * np.ones((100, 1))
    errors = da.relative_errors(reference * np.array([1.3, 0.9, 1])[:, None, None], reference)
    assert np.allclose(errors[:, 0], [0.3, 0.1, 0])


@pytest.mark.parametrize("name", da.BENCHMARKS)
def test_the_test_set_is_fixed_and_apart(name):
    _, test = da.data_sets(da.configure(pde=name, train_functions=3))
    config = da.configure(pde=name, variant=5, loss="physics", preset="paper")
    (train, other), (_, validation) = da.data_sets(config), da.data_sets(config, validation=True)
    assert len(test.inputs) == 200 and np.array_equal(test.inputs, other.inputs)
    everything = np.concatenate([train.inputs, test.inputs, validation.inputs])
    assert len(np.unique(everything[:, 5].round(12))) == len(everything)


def test_a_data_set_pairs_each_value_with_its_point():  # Burgers' u at t = 0 is its input
    inputs, points, values = da.data_set("burgers", 0, 2)
    assert np.allclose(values[:, points[:, 1] == 0], inputs)


# The loop and the optimisers ------------------------------------------------------------------


def same_parameters(one, other):
    return all(map(np.array_equal, jax.tree.leaves(one), jax.tree.leaves(other), strict=True))


def trained(loss, optimizer, params, steps, weights={}, chunk=100):  # noqa: B006
    train_chunk = da.make_train_chunk(loss, optimizer, weights)
    first = da.State(params, optimizer.init(params))
    return list(da.train(train_chunk, first, None, jax.random.key(0), steps, chunk))


@pytest.mark.parametrize("optimizer", [optax.sgd(0.1), optax.lbfgs()], ids=["sgd", "lbfgs"])
def test_the_loop_minimises_the_weighted_sum_and_logs_the_plain_terms(optimizer):
    def loss(w, data, key):
        return {"left": w[0] ** 2, "right": (w[0] - 4) ** 2}

    [(state, losses)] = trained(loss, optimizer, jnp.zeros(1), 30, {"right": 3})
    assert state.step == 30 and state.params[0] == pytest.approx(3)
    assert [losses["left"][-1], losses["right"][-1]] == pytest.approx([9, 1], rel=1e-4)


def test_each_step_has_a_batch_of_its_own_however_the_steps_are_chunked():
    def loss(w, data, key):
        return {"drawn": w * jax.random.uniform(key)}

    whole, parts = (trained(loss, optax.sgd(0.0), 1.0, 10, chunk=n) for n in (10, 4))
    assert [int(state.step) for state, _ in parts] == [4, 8, 10]
    drawn = np.hstack([losses["drawn"] for _, losses in parts])
    assert np.array_equal(drawn, whole[0][1]["drawn"]) and len(set(drawn)) == 10


def test_the_loop_stops_when_the_loss_is_not_finite():
    def loss(w, data, key):
        return {"fine": w, "root": 0 * jnp.sqrt(w)}

    with pytest.raises(FloatingPointError, match="root loss .* at step 4"):
        trained(loss, optax.sgd(1.0), 2.5, 100, chunk=2)


def test_the_loop_keeps_full_float32_on_any_device():
    chunk = da.make_train_chunk(lambda w, data, key: {"w": (w @ w).sum()}, optax.sgd(0.1))
    state = da.State(jnp.eye(2), optax.sgd(0.1).init(jnp.eye(2)))
    program = chunk.lower(state, None, jax.random.key(0), 2).as_text()
    assert program.count("precision = [HIGHEST") == program.count("dot_general") > 0


def rates(optimizer, steps):
    def step(state, _):  # with a steady gradient, Adam's update is its rate
        return optimizer.update(jnp.array(-0.5), state)[::-1]

    return np.array(jax.lax.scan(step, optimizer.init(jnp.array(0.0)), length=steps)[1])


def test_the_rate_warms_up_falls_and_stays_down():
    found = rates(da.make_optimizer(peak_rate=0.1, steps=1000, adam=True), 3000)
    assert np.allclose(found[[0, 20, 500]], [0.0025, 0.0971, 0.1 * 0.5**1.4], atol=2e-4)
    assert not found[1000:].any()


@pytest.mark.parametrize("steps", [100_000, 500])
def test_the_paper_presets_rate_falls_by_a_tenth_fifty_times(steps):
    found = rates(da.optimizer_for(da.configure(preset="paper", steps=steps)), steps)
    assert np.allclose(found[:: steps // 50], 1e-3 * 0.9 ** np.arange(50), rtol=1e-3)


def test_soap_is_adam_in_the_eigenbases_of_the_gradients():
    gradients, soap = rng().normal(size=(5, 3, 3)), da.soap(lambda step: 0.1, decay=0.9, every=3)
    state = soap.init([{"w": jnp.zeros((2, 3)), "b": jnp.zeros(3)}])
    m, v, left, right, bases = 0, 0, 0, 0, (np.eye(3), np.eye(3))
    for k, g in enumerate(gradients, 1):
        (update,), state = jax.jit(soap.update)([{"w": g[:2], "b": g[2]}], state)
        g, (L, R) = g / np.linalg.norm(g), bases
        m, v = 0.9 * m + 0.1 * g, 0.9 * v + 0.1 * (L.T @ g @ R) ** 2
        left, right = 0.9 * left + 0.1 * g @ g.T, 0.9 * right + 0.1 * g.T @ g
        step = L.T @ (0.96 * m + 0.04 * g) @ R / v**0.65 / np.mean(v**-0.15)
        expected = -0.1 / (1 - 0.9**k) ** 0.5 * L @ step @ R.T
        assert distance(np.vstack([update["w"], update["b"]]), expected) < 5e-3
        if k == 3:
            bases = np.linalg.eigh(left)[1], np.linalg.eigh(right)[1]
            v = (bases[0] ** 2).T @ v @ bases[1] ** 2


def test_soap_moves_the_output_of_a_long_layer_by_the_root_of_its_number_of_inputs():
    def moved(n):  # by the last of four steps, with n equal inputs
        soap, g = da.soap(lambda step: 1.0, every=2), jnp.ones((n, 1))
        state, update = soap.init(g), jax.jit(soap.update)
        for _ in range(4):
            step, state = update(g, state)
        return abs(step.sum().item()) / n**0.5

    assert moved(1024) == pytest.approx(moved(257), rel=0.01) and moved(1024) < 3


def test_soap_trains_every_array_whatever_its_shape():
    params = [jnp.zeros(shape) for shape in [(), (3,), (300, 2), (2, 3, 4)]]

    def loss(params, data, key):
        return {"fit": sum(jnp.sum((w - 1) ** 2) for w in params)}

    state, _ = trained(loss, da.make_optimizer(0.2, 2000), params, 2000)[-1]
    assert all(np.allclose(w, 1, atol=0.05) for w in state.params)


# Settings, and the command --------------------------------------------------------------------


def changed(one, other):
    return {name for name, x in vars(one).items() if x != vars(other)[name]} - {"from_preset"}


@pytest.mark.parametrize("name, loss", list(product(da.BENCHMARKS, ["data", "physics"])))
def test_a_preset_follows_the_problem_and_the_loss_alone(name, loss):
    configure = partial(da.configure, pde=name, loss=loss)
    for preset in da.CHOICES["preset"]:
        assert (
            len({replace(configure(preset=preset, variant=v), variant=1) for v in da.VARIANTS}) == 1
        )
        assert changed(configure(preset=preset), configure(preset=preset, depth=4)) == {"depth"}
        for optimizer in "soap", "adam", "muon":
            other = configure(preset=preset, optimizer=optimizer)
            assert changed(configure(preset=preset), other) <= {"optimizer", "learning_rate"}
    paper, small = configure(preset="paper"), configure(preset="paper-small")
    assert changed(paper, small) == {"preset", "functions", "points", "steps"}
    assert (paper.width, paper.activation, paper.init, paper.placement) == (
        64,
        "tanh",
        "glorot",
        "before",
    )
    assert (paper.optimizer, paper.condition_weight, paper.boundary) == ("adam", 1, "soft")


@pytest.mark.parametrize("name, loss", list(product(da.BENCHMARKS, ["data", "physics"])))
def test_the_gpu_preset_is_our_method_at_another_size(name, loss):
    cpu, gpu = (da.configure(pde=name, loss=loss, preset=preset) for preset in ("cpu", "gpu"))
    sizes = {"preset", "width", "train_functions", "functions", "points", "steps", "learning_rate"}
    assert {"width", "functions"} < changed(cpu, gpu) <= sizes | {"layers"}
    da.check_size(replace(gpu, variant=5), da.pde_for(gpu))


def test_the_gpu_preset_runs_without_one(capsys):
    da.run_and_print([0], da.configure(preset="gpu", steps=2, train_functions=8, layers=1))
    assert np.isfinite(float(capsys.readouterr().out.split("L2 error ")[1].split(",")[0]))


def test_soap_remembers_a_twentieth_of_the_run_but_never_enough_for_physics_to_diverge():
    def decay(optimizer):
        _, (_, (state,)) = optimizer.update(jnp.ones(()), optimizer.init(jnp.ones(())))
        return round(1 - state["m"].item(), 4)

    for loss, most in ("data", 0.997), ("physics", 0.99), ("both", 0.99):
        configs = [da.configure(loss=loss, steps=steps) for steps in (1, 1000, 10**6)]
        assert [decay(da.optimizer_for(config)) for config in configs] == [0.9, 0.98, most]
    assert decay(da.make_optimizer(0.1, 10**6)) == 0.99  # it cannot know the loss


def test_the_defaults_that_a_reader_sees_are_those_that_run():
    assert da.Config() == da.configure()
    assert da.configure(loss="physics", condition_weight=0).condition_weight == 0


def test_a_short_run_learns_and_soap_beats_adam(capsys):
    def error(optimizer):
        sizes = dict(width=16, layers=3, train_functions=200, steps=1000)
        da.run_and_print([0], da.configure(optimizer=optimizer, **sizes))
        return float(capsys.readouterr().out.split("L2 error ")[1].split(",")[0])

    assert error("soap") < min(0.03, error("adam") / 2)
