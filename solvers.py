"""Random input functions and reference solvers for the three benchmarks.

NumPy and SciPy in float64; arrays in, arrays out, N functions at a time. Every grid is
evenly spaced on [0, 1] and includes both ends. A solution is indexed [function, x, t] or
[function, x, y].

A reference must be far more exact than the models that it judges, so all three solvers are
spectral, and aim at a relative L2 error below TOLERANCE for each function.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import ArrayLike
from scipy import fft
from scipy.interpolate import CubicSpline
from scipy.linalg import cython_lapack

__all__ = [
    "InputError",
    "one_lapack_thread",
    "random_periodic_field",
    "random_rough_field",
    "random_smooth_field",
    "solve_burgers",
    "solve_diffusion_reaction",
    "solve_poisson",
    "spline_matrix",
    "unit_grid",
]

TOLERANCE = 1e-5
# Functions solved together. So few keep each matrix product below the size at which BLAS hands it
# to threads, which spin, and wait long for each other whenever another program holds a core.
CHUNK = 48


class InputError(ValueError):
    """Input that this project cannot take. The command shows it in one line, with no traceback."""


def unit_grid(*sides: int) -> np.ndarray:  # (number of nodes, len(sides)), row by row
    axes = np.meshgrid(*(np.linspace(0, 1, n) for n in sides), indexing="ij")
    return np.stack(axes, axis=-1).reshape(-1, len(sides))


# --------------------------------------------------------------------------------------------
# Random input functions. Function i is the same whatever `count` is.
# --------------------------------------------------------------------------------------------


def random_smooth_field(
    rng: np.random.Generator, count: int, sensors: int = 100, length: float = 0.2
) -> np.ndarray:  # (count, sensors)
    """A Gaussian field with covariance exp(-d² / 2 length²) at distance d."""
    x = np.linspace(0, 1, sensors)
    covariance = np.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
    # The matrix is too near to singular for Cholesky. Its symmetric square root exists, and
    # does not depend on the signs that a LAPACK build gives to the eigenvectors.
    variances, modes = np.linalg.eigh(covariance)
    variances[variances < 1e-12] = 0
    return rng.standard_normal((count, sensors)) @ (modes * np.sqrt(variances)) @ modes.T


def random_periodic_field(
    rng: np.random.Generator, count: int, sensors: int = 101, decay: float = 2
) -> np.ndarray:  # (count, sensors); the last sensor repeats the first
    """Σ_k √2 · 625 / ((2πk)² + 25)^decay · (a_k cos 2πkx + b_k sin 2πkx), a_k, b_k ~ N(0, 1)."""
    k = 2 * np.pi * np.arange(1, sensors // 2)  # the waves that the sensors can resolve
    amplitude = np.sqrt(2) * 625 / (k**2 + 25) ** decay
    phase = np.outer(k, np.linspace(0, 1, sensors) % 1)
    weights = amplitude * rng.standard_normal((count, 2, len(k)))
    return weights[:, 0] @ np.cos(phase) + weights[:, 1] @ np.sin(phase)


def random_rough_field(
    rng: np.random.Generator, count: int, side: int = 32, decay: float = 1.5
) -> np.ndarray:  # (count, side, side)
    """White noise filtered by |k|^(-decay); each sample has mean 0 and standard deviation 1."""
    k = np.hypot(*np.meshgrid(fft.fftfreq(side), fft.fftfreq(side)))
    k[0, 0] = np.inf  # removes the mean
    noise = rng.standard_normal((count, side, side, 2)) @ np.array([1, 1j])
    field = fft.ifft2(noise * k**-decay).real
    return field / field.std(axis=(1, 2), keepdims=True)


# --------------------------------------------------------------------------------------------
# Shared machinery: threads, input checks, time stepping, and the choice of resolution
# --------------------------------------------------------------------------------------------


@contextmanager
def one_lapack_thread() -> Iterator[None]:
    """For training. Before 0.12, JAX factorises matrices on a CPU with SciPy's OpenBLAS.

    Its threads then spin on the cores that JAX needs, and their number changes the rounding.
    """
    library = ctypes.CDLL(cython_lapack.__file__)
    if not hasattr(library, "scipy_openblas_set_num_threads"):  # SciPy has another BLAS here
        yield
        return
    threads = library.scipy_openblas_get_num_threads()
    library.scipy_openblas_set_num_threads(1)
    try:
        yield
    finally:
        library.scipy_openblas_set_num_threads(threads)


def _checked(name: str, values: ArrayLike, grid_axes: int, **positive: float) -> np.ndarray:
    """`values` as a float64 batch of gridded functions, or an error that says what is wrong."""
    if np.iscomplexobj(values):
        raise InputError(f"{name} must be real, not complex")
    if np.ma.is_masked(np.ma.asarray(values)):
        raise InputError(f"{name} has masked entries: fill them")
    array = np.asarray(values, dtype=np.float64)
    grid = array.shape[1:]
    if len(grid) != grid_axes or len(set(grid)) != 1 or grid[0] < 4 or len(array) == 0:
        shape = "(N" + ", n" * grid_axes + ")"
        raise InputError(f"{name} must have shape {shape}, N >= 1, n >= 4; got {array.shape}")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity")
    for coefficient, value in positive.items():
        if not 0 < value < np.inf:
            raise InputError(f"{coefficient} must be positive and finite; got {value}")
    return array


def _etdrk4(
    v: np.ndarray,
    rates: np.ndarray,
    nonlinear: Callable[[np.ndarray], np.ndarray],
    times: int,
    substeps: int,
) -> np.ndarray:  # (N, modes) -> (N, times, modes)
    """Integrate v' = rates · v + nonlinear(v) over t in [0, 1], to fourth order.

    Exponential time differencing (Cox and Matthews 2002) takes the stiff linear part exactly.
    """
    h = 1 / ((times - 1) * substeps)
    # The weights cancel badly near z = 0, so average them over a small circle around each z
    # (Kassam and Trefethen 2005).
    z = h * rates[:, None] + np.exp(1j * np.pi * (np.arange(32) + 0.5) / 32)
    phi1 = (np.exp(z) - 1) / z
    phi2 = (phi1 - 1) / z
    phi3 = (phi2 - 1 / 2) / z
    weights = (np.exp(z / 2) - 1) / z, phi1 - 3 * phi2 + 4 * phi3, 2 * phi2 - 4 * phi3
    half, first, middle, last = (h * w.mean(axis=1).real for w in (*weights, 4 * phi3 - phi2))
    decay = np.exp(h * rates / 2)

    snapshots = [v]
    for _ in range(times - 1):
        for _ in range(substeps):
            n1 = nonlinear(v)
            predictor = decay * v + half * n1
            n2 = nonlinear(predictor)
            n3 = nonlinear(decay * v + half * n2)
            n4 = nonlinear(decay * predictor + half * (2 * n3 - n1))
            v = decay**2 * v + first * n1 + middle * (n2 + n3) + last * n4
        snapshots.append(v)
    return np.stack(snapshots, axis=1)


def _converged(
    solve: Callable[[np.ndarray, int], np.ndarray],
    inputs: np.ndarray,
    resolutions: list[int],
    sees: Callable[[np.ndarray, int], ArrayLike] = lambda inputs, resolution: True,
) -> np.ndarray:
    """Refine each function's solution until two resolutions in a row agree; keep the finer.

    Both may have missed the same narrow feature, so the finer must also see all of its input.
    """
    for start in range(0, len(inputs), CHUNK):
        chunk = inputs[start : start + CHUNK]
        pending = np.arange(len(chunk))
        with np.errstate(all="ignore"):  # a coarse run may overflow; it then fails the test
            u = solve(chunk, resolutions[0])
            for resolution in resolutions[1:]:
                finer = solve(chunk[pending], resolution)
                change = np.linalg.norm(finer - u[pending], axis=(1, 2))
                size = np.linalg.norm(finer, axis=(1, 2))
                u[pending] = finer
                agree = np.isfinite(size) & (change <= TOLERANCE * size)
                pending = pending[~(agree & np.asarray(sees(chunk[pending], resolution)))]
                hopeless = resolution > 5 * resolutions[0] and not np.isfinite(size).any()
                if len(pending) == 0 or hopeless:
                    break
        if len(resolutions) > 1 and len(pending) > 0:
            raise InputError(
                f"function {start + pending[0]} is not resolved to {TOLERANCE:g} at resolution "
                f"{resolution}: it is too rough, or its solution is too steep or blows up"
            )
        if start == 0:
            solutions = np.empty((len(inputs), *u.shape[1:]))
        solutions[start : start + CHUNK] = u
    return solutions


# --------------------------------------------------------------------------------------------
# The three solvers. A `resolution` is used as given, unchecked; without one they choose.
# --------------------------------------------------------------------------------------------


def spline_matrix(sensors: int, x: np.ndarray) -> np.ndarray:  # (len(x), sensors)
    """The linear map from sensor readings to their not-a-knot cubic spline at x."""
    return CubicSpline(np.linspace(0, 1, sensors), np.eye(sensors))(x)


def solve_diffusion_reaction(
    source: ArrayLike,
    diffusion: float = 0.01,
    reaction: float = 0.01,
    times: int = 100,
    resolution: int | None = None,
) -> np.ndarray:  # (N, m) -> (N, m, times)
    """u_t = diffusion · u_xx + reaction · u² + f(x), with u = 0 at t = 0, x = 0 and x = 1.

    f is the cubic spline through `source`. Chebyshev collocation in x, ETDRK4 in t.
    """
    source = _checked("source", source, 1, diffusion=diffusion, **{"times - 1": times - 1})
    m = source.shape[1]

    @cache
    def eigenmodes(n: int) -> tuple[np.ndarray, ...]:
        nodes = chebyshev.chebpts2(n + 1)  # on [-1, 1], so d/dx is twice d/d(node)
        # Column j: the polynomial that is 1 at inner node j, and 0 at the others and the ends.
        basis = np.linalg.inv(chebyshev.chebvander(nodes, n))[:, 1:-1]
        u_xx = chebyshev.chebval(nodes[1:-1], chebyshev.chebder(basis, 2, scl=2)).T
        rates, to_nodes = (part.real for part in np.linalg.eig(diffusion * u_xx))
        to_sensors = chebyshev.chebvander(np.linspace(-1, 1, m), n) @ basis @ to_nodes
        spline = spline_matrix(m, (nodes[1:-1] + 1) / 2)
        return rates, to_nodes, np.linalg.inv(to_nodes), to_sensors, spline

    @cache
    def through_nodes(n: int) -> tuple[np.ndarray, np.ndarray]:  # readings -> nodes -> readings
        nodes = chebyshev.chebpts2(n + 1)
        to_series = np.linalg.inv(chebyshev.chebvander(nodes, n))
        back = chebyshev.chebvander(np.linspace(-1, 1, m), n) @ to_series
        return spline_matrix(m, (nodes + 1) / 2), back

    def sees(f: np.ndarray, n: int) -> ArrayLike:
        """Are the nodes as close as the sensors, or else enough to rebuild every reading?"""
        there, back = through_nodes(n)
        lost = np.linalg.norm(f @ there.T @ back.T - f, axis=1)
        return (n >= np.pi / 2 * (m - 1)) | (lost <= TOLERANCE * np.linalg.norm(f, axis=1))

    def solve(f: np.ndarray, n: int) -> np.ndarray:
        rates, to_nodes, to_modes, to_sensors, spline = eigenmodes(n)
        f = f @ spline.T

        def nonlinear(v: np.ndarray) -> np.ndarray:
            return (reaction * (v @ to_nodes.T) ** 2 + f) @ to_modes.T

        v = _etdrk4(np.zeros_like(f), rates, nonlinear, times, substeps=-(-n // (times - 1)))
        return (v.swapaxes(0, 1) @ to_sensors.T).transpose(1, 2, 0)  # a small product a time

    ladder = [48, 72, 108, 162, 243, 364, 546, 819, 1228]
    return _converged(solve, source, [resolution] if resolution else ladder, sees)


def solve_burgers(
    u0: ArrayLike, viscosity: float = 0.01, times: int = 101, resolution: int | None = None
) -> np.ndarray:  # (N, m) -> (N, m, times)
    """u_t + u u_x = viscosity · u_xx, periodic in x, from the Fourier series through `u0`.

    `resolution` Fourier modes in x, with products formed free of aliasing; ETDRK4 in t.
    """
    u0 = _checked("u0", u0, 1, viscosity=viscosity, **{"times - 1": times - 1})
    if (np.abs(u0[:, 0] - u0[:, -1]) > TOLERANCE * np.abs(u0).max(axis=1)).any():
        raise InputError("u0 must be periodic and include both ends: u0[:, -1] == u0[:, 0]")
    m = u0.shape[1] - 1

    def solve(u: np.ndarray, n: int) -> np.ndarray:
        k = 2 * np.pi * np.arange(n)
        grid = fft.next_fast_len(3 * n, real=True)
        spectrum = fft.rfft(u[:, :-1], norm="forward")
        if m % 2 == 0:
            spectrum[:, -1] /= 2  # the shortest wave is shared between +k and -k
        v = np.pad(spectrum, ((0, 0), (0, n)))[:, :n]

        def nonlinear(v: np.ndarray) -> np.ndarray:  # -(u² / 2)_x
            u = fft.irfft(v, grid, norm="forward")
            return -0.5j * k * fft.rfft(u * u, norm="forward")[:, :n]

        substeps = -(-3 * n // (2 * (times - 1)))
        v = _etdrk4(v, -viscosity * k**2, nonlinear, times, substeps)
        stride = -(-2 * n // m)  # sum the series on a grid that holds every mode and sensor
        u = fft.irfft(v, stride * m, norm="forward")[..., ::stride]
        return np.concatenate([u, u[..., :1]], axis=-1).transpose(0, 2, 1)

    ladder = [int(max(64, m // 2 + 1) * 1.5**level) for level in range(10)]
    return _converged(solve, u0, [resolution] if resolution else ladder)


def solve_poisson(
    source: ArrayLike, conductivity: float = 0.01, resolution: int | None = None
) -> np.ndarray:  # (N, n, n) -> (N, n, n)
    """conductivity · (u_xx + u_yy) + f = 0, with u = 0 on the edge; f is bilinear in each cell.

    A double sine series: u_kl = f_kl / (conductivity · (k² + l²)), for k, l = π, 2π, ...
    Writing 1 / (k² + l²) as ∫ exp(-s k²) exp(-s l²) ds separates x from y. Modes then cost so
    little that the default takes enough of them for the roughest source that the grid can hold.
    """
    f = _checked("source", source, 2, conductivity=conductivity)
    x, h = np.linspace(0, 1, f.shape[1], retstep=True)
    k = np.pi * np.arange(1, (resolution or 256 * len(x)) + 1)
    sines = np.sin(np.outer(x, k))
    sines[-1] = 0  # sin(π j), without the rounding error

    # The sine coefficients of each node's hat function. The two at the ends are half hats.
    hats = 8 * np.sin(k * h / 2) ** 2 / (k**2 * h) * sines
    hats[0] = 2 / k - 2 * np.sin(k * h) / (k**2 * h)
    hats[-1] = -np.cos(k) * hats[0]

    u = np.zeros_like(f)
    step = 0.5  # the trapezoid rule in log s converges exponentially: this gives about 1e-8
    for s in np.exp(np.arange(2 * np.log(h) - 20, 1, step)):
        smooth = np.einsum("ik,jk->ij", sines * np.exp(-s * k**2), hats)  # not by BLAS: see CHUNK
        u += smooth @ f @ (step * s * smooth.T)
    return u / conductivity
