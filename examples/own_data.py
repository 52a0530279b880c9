"""Train any of the five variants on your own data, compare them, or apply a saved model.

    python examples/own_data.py data.npz --variant 1 2 --seeds 0 1 2 --out runs/mine
    python examples/own_data.py new.npz --predict runs/mine/variant2/seed0.npz --out runs/new

docs/usage.md describes the files that it reads and writes.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run in a clone, uninstalled

from readers.layouts import Functions, match_columns, read, sensor_order

import deeponet_attention as da

FORMAT = 1  # of scores.json and of the files of predictions
COSTS = "parameters  train s  inference ms"


class Row(NamedTuple):
    name: str
    seeds: str
    errors: np.ndarray  # (held-out, centred and training; channels)
    costs: str = ""


def split(functions: Functions, fraction: float) -> list[Functions]:
    """Hold out whole functions: the same ones for every variant and seed."""
    count = len(functions.inputs)
    if not 0 < fraction < 1 or count < 2:
        raise ValueError("holding out needs a --holdout between 0 and 1, and at least 2 functions")
    held = min(max(round(fraction * count), 1), count - 1)
    order = np.random.default_rng(0).permutation(count)
    inputs, points, values = functions[:3]
    return [
        functions._replace(
            inputs=inputs[i], points=points[i] if points.ndim == 3 else points, values=values[i]
        )
        for i in (np.sort(order[held:]), np.sort(order[:held]))
    ]


def inputs_at(sensors: np.ndarray, functions: Functions) -> np.ndarray | None:
    """The functions' readings in the order of `sensors`, or None if they were taken elsewhere."""
    if functions.sensors is None:
        return functions.inputs
    order = sensor_order(functions.sensors, sensors)
    return None if order is None else functions.inputs[:, order]


def encodings(config: da.Config, sensors: np.ndarray, d: int, cycles: int | None) -> tuple:
    """Of the tokens and of the query. Sensors on a line, such as a history, get faster waves."""
    m, d_s = sensors.shape
    if cycles is None:
        cycles = min(m // 8, 8) if d_s == 1 and config.encoding == "tuned" else 0
    if cycles < 0:
        raise ValueError("--sensor-cycles must be 0 or more")
    wave = ("waves", config.max_cycles) if config.encoding == "tuned" else ("vaswani", 1)
    query = (wave,) * max(d, d_s)
    return (("waves", cycles),) * d_s if cycles else query, query


def read_task(flags: argparse.Namespace, config: da.Config, start: da.Model | None) -> da.Task:
    files = [*flags.files, flags.test] if flags.test else flags.files
    if len(files) == 2 and not flags.test:  # as the shell expands data_*.npz
        files = sorted(files, key=lambda path: "test" in path.name.lower())
        if ["test" in path.name.lower() for path in files] != [False, True]:
            raise ValueError("which of the two files is held out? Name it with --test")
    parts = [part for path in files for part in read(path, flags.layout, flags.decimal)]
    if len(parts) > 2:
        raise ValueError(f"found {len(parts)} sets of functions: give one to train, one to test")
    origin = f"from {files[-1]}" if len(parts) == 2 else "at random, the same in every run"
    train, test = parts if len(parts) == 2 else split(parts.pop(), flags.holdout)
    match_columns(train.columns, test.columns, "the held-out functions")
    if start:
        match_columns(start.problem.columns, train.columns, "these functions")
        if (inputs := inputs_at(start.problem.sensors, train)) is not None:
            train = train._replace(inputs=inputs, sensors=start.problem.sensors)

    (_, m, c_a), (_, count, c_u), d = train.inputs.shape, train.values.shape, train.points.shape[-1]
    sizes = (m, c_a, d, c_u), (*test.inputs.shape[1:], test.points.shape[-1], test.values.shape[2])
    if sizes[0] != sizes[1]:
        raise ValueError(
            "(sensors, input channels, coordinates, output channels) are "
            f"{sizes[0]} for training, but {sizes[1]} for the held-out functions"
        )
    sensors = da.unit_grid(m) if train.sensors is None else train.sensors.astype(float)
    corners = [f(x.points.reshape(-1, d), axis=0) for x in (train, test) for f in (np.min, np.max)]
    box = np.array([np.min(corners, axis=0), np.max(corners, axis=0)], dtype=float)

    where = f"in {sensors.shape[1]}-D"
    if train.sensors is None:
        where = "with no positions given, so taken as evenly spaced on a line"
    sharing = "shared by all functions" if train.points.ndim == 2 else "for each function"
    spans = " x ".join(f"[{low:g}, {high:g}]" for low, high in box.T)
    da.say(
        f"functions: {len(train.inputs)} to train, {len(test.inputs)} held out {origin}\n"
        f"sensors:   {m} {where}\n"
        f"points:    {count} in {d}-D, {sharing}, in {spans}\n"
        f"channels:  {c_a} in, {c_u} out"
    )
    tokens, query = encodings(config, sensors, d, flags.sensor_cycles)
    names: dict[str, Any] = dict(coordinates=train.coordinates, columns=train.columns)
    problem = da.Problem(sensors, box, tokens, query, c_a, c_u, **names)
    if (inputs := inputs_at(sensors, test)) is None:
        raise ValueError("the held-out functions have sensors at other positions: try --predict")
    return da.Task(problem, da.Data(*train[:3]), da.Data(inputs, test.points, test.values))


def channel_errors(predicted: np.ndarray, values: np.ndarray) -> np.ndarray:  # (2, c_u)
    """Mean errors against the solution, which an offset flatters, and against it less its mean."""
    mean = values.mean(axis=(0, 1), dtype=float)
    errors = [da.relative_errors(predicted - shift, values - shift) for shift in (0 * mean, mean)]
    return np.mean(errors, axis=1)


def save_predictions(path: Path, **arrays: Any) -> None:
    da.write_atomically(path, lambda file: np.savez(file, format=FORMAT, **arrays))


def some_training(task: da.Task) -> da.Data:
    """The functions on which the training error is taken."""
    inputs, points, values = task.train
    return da.Data(inputs[:100], points[:100] if points.ndim == 3 else points, values[:100])


def seed_errors(checkpoint: Path, path: Path, task: da.Task) -> np.ndarray:  # (3, c_u)
    """Held-out, centred and training errors. The predictions are saved, and made only once."""
    fresh = path.exists() and path.stat().st_mtime > checkpoint.stat().st_mtime
    if not fresh or "training_error" not in np.load(path):
        model, seen = da.load(checkpoint), some_training(task)
        training_error = channel_errors(da.predict(model, *seen[:2]), seen.values)[0]
        predicted = da.predict(model, *task.test[:2])
        arrays = dict(predictions=predicted, training_error=training_error, **task.test._asdict())
        save_predictions(path, **arrays)
    saved = np.load(path)
    held_out = channel_errors(saved["predictions"], task.test.values)
    return np.vstack([held_out, saved["training_error"]])


def train_variant(
    config: da.Config, task: da.Task, out: Path, flags: argparse.Namespace, start: da.Model | None
) -> Row:
    result = da.run_seeds(config, flags.seeds, out, task, flags.checkpoint_every, start)
    scores = {}
    for seed in (entry["seed"] for entry in result["runs"]):
        if (checkpoint := out / f"seed{seed}.npz").exists():
            scores[seed] = seed_errors(checkpoint, out / f"predictions{seed}.npz", task)
    names = "error", "centred", "training"
    runs = [dict(zip(names, e.tolist(), strict=True), seed=seed) for seed, e in scores.items()]
    da.write_text(out / "scores.json", json.dumps({"format": FORMAT, "runs": runs}, indent=1))
    costs = "{parameters:>11,} {train_seconds:>8.0f} {inference_ms:>13.1f}".format(**result)
    return Row(str(config.variant), str(len(scores)), np.mean(list(scores.values()), axis=0), costs)


def yardsticks(task: da.Task) -> Iterator[Row]:
    """What needs no network: the mean solution, and a linear map where points are shared."""
    seen = some_training(task)
    for name, guess in ("mean solution", da.mean_solution), ("least squares", da.least_squares):
        held_out, fitted = (guess(task.train, data) for data in (task.test, seen))
        if held_out is not None and fitted is not None:
            errors = channel_errors(held_out, task.test.values), channel_errors(fitted, seen.values)
            yield Row(name, "", np.vstack([errors[0], errors[1][0]]))


def compare(flags: argparse.Namespace) -> None:
    settings = {k: v for k, v in vars(flags).items() if k in da.Config.__dataclass_fields__}
    if settings.get("preset", "cpu") == "cpu":
        settings.setdefault("optimizer", "muon")  # real data is often too noisy for the finish
        if not flags.start:  # with these, attention can mix sensors that are near no point
            settings.setdefault("placement", "both")
            settings.setdefault("heads", math.gcd(settings.get("width", 4), 4))
    start = da.load(flags.start) if flags.start else None
    variants = flags.variants or [start.config.variant if start else 2]
    each = [settings | {"variant": variant} for variant in dict.fromkeys(variants)]
    configs = [da.configure(**da.inherit(start, given) if start else given) for given in each]
    task = read_task(flags, configs[0], start)
    for config in configs:
        da.check_size(config, task.problem)
    networks = []
    for config in configs:
        out = flags.out / f"variant{config.variant}" if len(configs) > 1 else flags.out
        networks.append(train_variant(config, task, out, flags, start))

    simple = list(yardsticks(task))
    da.say(f"\n{'variant':>13}  channel  seeds     error   centred  training  {COSTS}")
    for row in networks + simple:
        for channel, errors in enumerate(row.errors.T):
            figures = " ".join(f"{error:>9.2e}" for error in errors)
            da.say(f"{row.name:>13} {channel:>8} {row.seeds:>6} {figures} {row.costs}".rstrip())
    for channel in range(task.problem.output_channels):
        best = min(simple + networks, key=lambda row: row.errors[1, channel])
        if not best.seeds:
            da.say(f"channel {channel}: no network beat the row '{best.name}'")


def apply_model(flags: argparse.Namespace) -> None:
    target = flags.out / "predictions.npz"
    if target.exists():
        raise ValueError(f"{target} exists: change --out")
    if len(flags.files) > 1 or flags.test:
        raise ValueError("--predict takes one file")
    model = da.load(flags.predict)
    *others, new = read(flags.files[0], flags.layout, flags.decimal, labelled=False)
    if others:
        da.say("the file has a training set and a test set: predicting the test set")
    match_columns(model.problem.columns, new.columns, str(flags.files[0]))
    inputs, points, sensors = inputs_at(model.problem.sensors, new), new.points, None
    if inputs is None:
        da.say(f"the file's {len(new.sensors)} sensors are at other positions than the model's")
        inputs, sensors = new.inputs, new.sensors
    if points is None:
        saved = sorted(flags.predict.parent.glob("predictions[0-9]*.npz"))
        if not saved or (points := np.load(saved[0])["points"]).ndim == 3:
            raise ValueError(f"{flags.files[0]} has no points to predict at: add them")
        da.say(f"no points given, so taking those of {saved[0]}")
    predicted = da.predict(model, inputs, points, sensors)
    flags.out.mkdir(parents=True, exist_ok=True)
    save_predictions(target, predictions=predicted, inputs=inputs, points=points)
    da.say(f"{target}: (functions, points, channels) = {predicted.shape}")
    if new.values is not None and new.values.shape == predicted.shape:
        for channel, (error, centred) in enumerate(channel_errors(predicted, new.values).T):
            da.say(f"channel {channel}: error {error:.2e}, centred {centred:.2e}")


def main(argv: Sequence[str] | None = None) -> int:
    fixed = "pde", "variant", "train_functions", "condition_weight", "labelled", "boundary"
    parser = da.make_parser("Train on your own data, or apply a saved model.", without=fixed)
    parser.epilog = "docs/usage.md gives the defaults, and the layouts of the files."
    parser.set_defaults(out=Path("runs/own-data"))
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help=".npz, .mat, or a folder of CSV tables")
    add("--variant", dest="variants", nargs="+", type=int, default=None, help="any of 1 to 5")
    add("--sensor-cycles", type=int, default=None, help="the tokens' fastest wave; 0: the points'")
    add("--test", type=Path, default=None, help="a file of held-out functions")
    add("--holdout", type=float, default=0.2, help="the share held out otherwise (default: 0.2)")
    add("--layout", default=None, help="which reading to take, where a file has several")
    add("--decimal", choices=["point", "comma"], default=None, help="a CSV's decimal mark")
    add("--predict", type=Path, default=None, metavar="CHECKPOINT", help="apply this model to FILE")
    flags = parser.parse_args(argv)
    return da.exit_status(lambda: (apply_model if flags.predict else compare)(flags))


if __name__ == "__main__":
    sys.exit(main())
