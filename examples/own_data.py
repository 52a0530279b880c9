"""Train any of the five variants on your own data, compare them, or apply a saved model.

    python examples/own_data.py data.npz --variant 1 2 --seeds 0 1 2 --out runs/mine
    python examples/own_data.py new.npz --predict runs/mine/variant2/seed0.npz --out runs/new

docs/usage.md describes the files that it reads and writes.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run in a clone, uninstalled

from readers.layouts import Functions, read, sensor_order

import deeponet_attention as da

FORMAT = 1  # of scores.json and of the files of predictions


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


def inputs_at(sensors: np.ndarray, functions: Functions, whose: str) -> np.ndarray:
    """The functions' readings, in the order of `sensors`."""
    if functions.sensors is None:
        return functions.inputs
    return functions.inputs[:, sensor_order(functions.sensors, sensors, whose)]


def read_task(flags: argparse.Namespace, config: da.Config) -> da.Task:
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
    print(
        f"functions: {len(train.inputs)} to train, {len(test.inputs)} held out {origin}\n"
        f"sensors:   {m} {where}\n"
        f"points:    {count} in {d}-D, {sharing}, in {spans}\n"
        f"channels:  {c_a} in, {c_u} out"
    )
    wave = ("waves", config.max_cycles) if config.encoding == "tuned" else ("vaswani", 1)
    encoding = (wave,) * max(d, sensors.shape[1])
    problem = da.Problem(sensors, box, encoding, encoding, c_a, c_u, coordinates=train.coordinates)
    held_out = da.Data(inputs_at(sensors, test, "the held-out functions"), test.points, test.values)
    return da.Task(problem, da.Data(*train[:3]), held_out)


def channel_errors(predicted: np.ndarray, values: np.ndarray) -> np.ndarray:  # (2, c_u)
    """Mean errors against the solution, which an offset flatters, and against it less its mean."""
    mean = values.mean(axis=(0, 1), dtype=float)
    errors = [da.relative_errors(predicted - shift, values - shift) for shift in (0 * mean, mean)]
    return np.mean(errors, axis=1)


def save_predictions(path: Path, **arrays: Any) -> None:
    da.write_atomically(path, lambda file: np.savez(file, format=FORMAT, **arrays))


def train_variant(config: da.Config, task: da.Task, out: Path, flags: argparse.Namespace) -> str:
    """Train every seed, save its held-out predictions, and return the variant's table rows."""
    result = da.run_seeds(config, flags.seeds, out, task, flags.checkpoint_every)
    scores = {}
    for seed in (entry["seed"] for entry in result["runs"]):
        checkpoint = out / f"seed{seed}.npz"
        if checkpoint.exists():
            path = out / f"predictions{seed}.npz"
            if not path.exists() or path.stat().st_mtime <= checkpoint.stat().st_mtime:
                predicted = da.predict(da.load(checkpoint), *task.test[:2])
                save_predictions(path, predictions=predicted, **task.test._asdict())
            scores[seed] = channel_errors(np.load(path)["predictions"], task.test.values)
    runs = [dict(seed=k, error=e[0].tolist(), centred=e[1].tolist()) for k, e in scores.items()]
    text = json.dumps({"format": FORMAT, "runs": runs}, indent=1)
    da.write_text(out / "scores.json", text)
    return "\n".join(
        f"{config.variant:>7} {channel:>8} {len(scores):>6} {error:>9.2e} {centred:>9.2e} "
        f"{result['parameters']:>11,} {result['train_seconds']:>8.0f} "
        f"{result['inference_ms']:>13.1f}"
        for channel, (error, centred) in enumerate(np.mean(list(scores.values()), axis=0).T)
    )


def compare(flags: argparse.Namespace) -> None:
    settings = {k: v for k, v in vars(flags).items() if k in da.Config.__dataclass_fields__}
    configs = [da.configure(**settings, variant=v) for v in dict.fromkeys(flags.variants)]
    task = read_task(flags, configs[0])
    for config in configs:
        weights = config.functions * config.heads * len(task.problem.sensors) ** 2
        if da.VARIANTS[config.variant].self_attention and weights > 10**9:
            raise ValueError(
                f"variant {config.variant} would hold {4 * weights / 1e9:.0f} GB of self-attention "
                "weights: use fewer sensors or --functions, or variant 1, 2 or 4"
            )
    rows = []
    for config in configs:
        out = flags.out / f"variant{config.variant}" if len(configs) > 1 else flags.out
        rows.append(train_variant(config, task, out, flags))
    header = "variant  channel  seeds     error   centred  parameters  train s  inference ms"
    print("", header, *rows, sep="\n")


def apply_model(flags: argparse.Namespace) -> None:
    target = flags.out / "predictions.npz"
    if target.exists():
        raise ValueError(f"{target} exists: change --out")
    if len(flags.files) > 1 or flags.test:
        raise ValueError("--predict takes one file")
    model = da.load(flags.predict)
    *others, new = read(flags.files[0], flags.layout, flags.decimal, labelled=False)
    if others:
        print("the file has a training set and a test set: predicting the test set")
    inputs, points = inputs_at(model.problem.sensors, new, "the model and the file"), new.points
    if points is None:
        saved = sorted(flags.predict.parent.glob("predictions[0-9]*.npz"))
        if not saved or (points := np.load(saved[0])["points"]).ndim == 3:
            raise ValueError(f"{flags.files[0]} has no points to predict at: add them")
        print(f"no points given, so taking those of {saved[0]}")
    predicted = da.predict(model, inputs, points)
    flags.out.mkdir(parents=True, exist_ok=True)
    save_predictions(target, predictions=predicted, inputs=inputs, points=points)
    print(f"{target}: (functions, points, channels) = {predicted.shape}")
    if new.values is not None and new.values.shape == predicted.shape:
        for channel, (error, centred) in enumerate(channel_errors(predicted, new.values).T):
            print(f"channel {channel}: error {error:.2e}, centred {centred:.2e}")


def main(argv: Sequence[str] | None = None) -> int:
    fixed = "pde", "variant", "train_functions", "condition_weight"
    parser = da.make_parser("Train on your own data, or apply a saved model.", without=fixed)
    parser.epilog = "Settings not given are the preset's for dr. See docs/usage.md for the layouts."
    parser.set_defaults(out=Path("runs/own-data"))
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help=".npz, .mat, or a folder of CSV tables")
    add("--variant", dest="variants", nargs="+", type=int, default=[2], help="any of 1 to 5")
    add("--test", type=Path, default=None, help="a file of held-out functions")
    add("--holdout", type=float, default=0.2, help="the share held out otherwise (default: 0.2)")
    add("--layout", default=None, help="which reading to take, where a file has several")
    add("--decimal", choices=["point", "comma"], default=None, help="a CSV's decimal mark")
    add("--predict", type=Path, default=None, metavar="CHECKPOINT", help="apply this model to FILE")
    flags = parser.parse_args(argv)
    return da.exit_status(lambda: (apply_model if flags.predict else compare)(flags))


if __name__ == "__main__":
    sys.exit(main())
