"""Train any of the five variants on your own data, compare them, or apply a saved model.

    python examples/own_data.py data.npz --variant 1 2 --seeds 0 1 2 --out runs/mine
    python examples/own_data.py new.npz --predict runs/mine/variant2/seed0.npz --out runs/new

docs/own-data.md describes the files that it reads and writes.
"""

import argparse
import json
import os
import re
import sys
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run in a clone, uninstalled

from readers.layouts import Functions, match_columns, read, sensor_order

import deeponet_attention as da
from deeponet_support import folders, metrics, problems, training_range, validation
from deeponet_support.checkpoints import write_atomically, write_text
from deeponet_support.console import exit_status, say, warn
from solvers import InputError

FORMAT = 1  # of scores.json and of the files of predictions
DEFAULTS = dict(placement="both", max_cycles=3)  # so that sensors near no point can be mixed
COSTS = "parameters  train s  inference ms"
channel_errors = partial(metrics.by_channel, da.support.method)


class Row(NamedTuple):
    name: str
    seeds: str
    errors: np.ndarray  # (held-out, centred and training; channels)
    costs: str = ""


def split(
    functions: Functions, fraction: float, start: da.Model | None = None, parameters: bool = False
) -> list[Functions]:
    """Hold out whole functions, the same ones for every variant and seed.

    None is a copy of a training function, or one that `start` has trained on.
    """
    inputs, count = functions.inputs, len(functions.inputs)
    if not 0 < fraction < 1 or count < 2:
        raise InputError("holding out needs a --holdout between 0 and 1, and at least 2 functions")
    order = np.random.default_rng(0).permutation(count)
    if start and inputs.shape[1:] == (len(start.problem.sensors), start.problem.input_channels):
        order = order[~training_range.trained_on(start, inputs)[order]]
    if not len(order):
        raise InputError("the model to start from has trained on all of these: add a --test file")
    if parameters or validation.look_like_parameters(inputs, positions(functions)):
        sketches = training_range.sketch(problems.parameter_scale(inputs), inputs)
    else:
        sketches = training_range.sketch(problems.channel_scale(inputs), inputs)

    def with_copies(first: int) -> np.ndarray:
        return training_range.among(sketches, sketches[order[:first]])

    wanted = min(max(round(fraction * count), 1), count - 1)
    first = bisect_left(range(wanted), wanted, key=lambda first: with_copies(first).sum())
    if (held := with_copies(first)).all():
        raise InputError("no function is left to train on: are they all copies? Lower --holdout")
    return [training_range.selected(functions, ~held), training_range.selected(functions, held)]


def positions(functions: Functions) -> np.ndarray:
    given = functions.sensors
    return da.unit_grid(functions.inputs.shape[1]) if given is None else given.astype(float)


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
        raise InputError("--sensor-cycles must be 0 or more")
    along = ("waves", config.max_cycles) if config.encoding == "tuned" else ("vaswani", 1)
    query = (along,) * max(d, d_s)
    return (("waves", cycles),) * d_s if cycles else query, query


def named_test(path: Path) -> bool:
    """By a whole word: data_test.npz and dataTest2.mat are, but latest.npz is not."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", path.name)
    return any(re.fullmatch("test(s|ing|set|data)?", word.lower()) for word in words)


def read_functions(flags: argparse.Namespace, start: da.Model | None) -> tuple:
    """Those to train on, those held out, and whether chance chose them."""
    files = [*flags.files, flags.test] if flags.test else flags.files
    if len(files) == 2 and not flags.test:  # as the shell expands data_*.npz
        files = sorted(files, key=named_test)
        if list(map(named_test, files)) != [False, True]:
            raise InputError("which of the two files is held out? Name it with --test")
    parts = [part for path in files for part in read(path, flags.layout, flags.decimal)]
    if len(parts) > 2:
        raise InputError(f"found {len(parts)} sets of functions: give one to train, one to test")
    train = parts[0]
    if start:
        match_columns(columns_of(start), train.columns, "these functions")
        if (inputs := inputs_at(start.problem.sensors, train)) is not None:
            train = train._replace(inputs=inputs, sensors=start.problem.sensors)
    if len(parts) == 2:
        if "holdout" in flags:
            raise InputError(f"--holdout does nothing, since {files[-1]} is held out: drop it")
        test, origin = parts[1], f"from {files[-1]}"
    else:
        fraction = getattr(flags, "holdout", 0.2)
        train, test = split(train, fraction, start, flags.inputs_are == "parameters")
        origin = "at random, the same in every run"
    match_columns(train.columns, test.columns, "the held-out functions")
    say(f"functions: {len(train.inputs)} to train, {len(test.inputs)} held out {origin}")
    return train, test, len(parts) == 1


def columns_of(model: da.Model) -> dict[str, Any]:
    return model.training_range.notes.get("columns", {})


def make_task(train: Functions, test: Functions, config: da.Config, cycles: int | None) -> da.Task:
    (_, m, c_a), (_, count, c_u), d = train.inputs.shape, train.values.shape, train.points.shape[-1]
    test_m = test.inputs.shape[1] if test.sensors is None else m  # with positions, any number does
    sizes = (m, c_a, d, c_u), (test_m, *(x.shape[-1] for x in test[:3]))
    if sizes[0] != sizes[1]:
        raise InputError(
            "(sensors, input channels, coordinates, output channels) are "
            f"{sizes[0]} for training, but {sizes[1]} for the held-out functions"
        )
    sensors = positions(train)
    corners = [f(x.points.reshape(-1, d), axis=0) for x in (train, test) for f in (np.min, np.max)]
    box = np.array([np.min(corners, axis=0), np.max(corners, axis=0)], dtype=float)

    where = f"in {sensors.shape[1]}-D"
    if train.sensors is None:
        where = "with no positions given, so taken as evenly spaced on a line"
    sharing = "shared by all functions" if train.points.ndim == 2 else "for each function"
    spans = " x ".join(f"[{low:g}, {high:g}]" for low, high in box.T)
    say(
        f"sensors:   {m} {where}\n"
        f"points:    {count} in {d}-D, {sharing}, in {spans}\n"
        f"channels:  {c_a} in, {c_u} out"
    )
    tokens, query = encodings(config, sensors, d, cycles)
    problem = da.Problem(sensors, box, tokens, query, c_a, c_u, coordinates=train.coordinates)
    if (inputs := inputs_at(sensors, test)) is None:
        say(f"the {len(test.sensors)} sensors of the test functions are at other positions")
        problem, inputs = replace(problem, test_sensors=test.sensors), test.inputs
    return da.Task(problem, da.Data(*train[:3]), da.Data(inputs, test.points, test.values))


def save_predictions(path: Path, **arrays: Any) -> None:
    write_atomically(path, lambda file: np.savez(file, format=FORMAT, **arrays))


def keep(path: Path, write: Callable[[Path], None]) -> None:
    """Other seeds' processes may write the same file. A read-only folder is just shown."""
    if os.access(path.parent, os.W_OK):
        with folders.turn(path.parent):
            write(path)


def check_folder(out: Path, seeds: Sequence[int]) -> None:
    """The files that this script adds to a run's folder must not replace any of the user's."""
    folders.derived_json(out / "scores.json")
    for seed in seeds:
        path = out / f"predictions{seed}.npz"
        finished = [
            run["seed"] for run in folders.derived_json(out / "result.json").get("runs", [])
        ]
        if path.exists() and seed not in finished and not (out / f"seed{seed}.npz").exists():
            raise InputError(f"{path} belongs to no run of ours: change --out")


def seed_errors(out: Path, seed: int, task: da.Task) -> np.ndarray:  # (3, c_u)
    """Held-out, centred and training errors. The predictions are saved."""
    model = da.load(out / f"seed{seed}.npz")
    seen = training_range.selected(task.train, slice(metrics.TRAINING_SAMPLE))
    fitted = da.predict(model, seen.inputs, seen.points, extrapolate=True)
    training_error = channel_errors(model.u_scale, fitted, seen.values)[0]
    if task.problem.test_sensors is not None:
        model = da.with_sensors(model, task.problem.test_sensors)
    test = training_range.selected(task.test, ~training_range.trained_on(model, task.test.inputs))
    predicted = da.predict(model, test.inputs, test.points, extrapolate=True)
    arrays = dict(predictions=predicted, training_error=training_error, **test._asdict())
    keep(out / f"predictions{seed}.npz", partial(save_predictions, **arrays))
    return np.vstack([channel_errors(model.u_scale, predicted, test.values), training_error])


def variant_row(result: dict[str, Any], out: Path, task: da.Task) -> Row:
    seeds = [run["seed"] for run in result["runs"] if (out / f"seed{run['seed']}.npz").exists()]
    errors = {seed: seed_errors(out, seed, task) for seed in seeds}
    names = "error", "centred", "training"
    runs = [dict(zip(names, e.tolist(), strict=True), seed=seed) for seed, e in errors.items()]
    text = json.dumps({"format": FORMAT, "runs": runs}, indent=1)
    keep(out / "scores.json", partial(write_text, text=text))
    costs = "{parameters:>11,} {train_seconds:>8.0f} {inference_ms:>13.1f}".format(**result)
    mean = np.mean(list(errors.values()), axis=0)
    return Row(str(result["config"]["variant"]), str(len(seeds)), mean, costs)


def chosen_configs(flags: argparse.Namespace, start: da.Model | None) -> list[da.Config]:
    given = {name: x for name, x in vars(flags).items() if name in da.Config.__dataclass_fields__}
    ours = given.get("preset", "cpu") in ("cpu", "gpu")
    defaults: dict[str, Any] = dict(DEFAULTS) if ours else {}
    if start:
        if flags.sensor_cycles is not None:
            raise InputError("--sensor-cycles does nothing to the model to start from: drop it")
        defaults |= validation.architecture(start.config)
    variants = dict.fromkeys(flags.variant or [defaults.get("variant", 2)])
    return [da.configure(**defaults | given | {"variant": variant}) for variant in variants]


def check_split(config: da.Config, task: da.Task, start: da.Model) -> None:
    """A model with no whole record of its functions is safe only on the split that it had."""
    same_task = validation.adopted(config, task)[0].pde == start.config.pde
    if not start.training_range.whole_history and not same_task:
        raise InputError(
            "the model to start from does not record which functions it trained on, so a random "
            "split might hold out some of them: give new ones with --test"
        )


def compare(flags: argparse.Namespace) -> None:
    if flags.extrapolate:
        raise InputError("--extrapolate does nothing without --predict")
    start = da.load(flags.start) if flags.start else None
    configs = chosen_configs(flags, start)
    train, test, at_random = read_functions(flags, start)
    task = make_task(train, test, configs[0], flags.sensor_cycles)
    task = task._replace(problem=replace(task.problem, inputs_are=flags.inputs_are))
    if start and at_random:
        check_split(configs[0], task, start)
    outs = [flags.out / f"variant{c.variant}" if len(configs) > 1 else flags.out for c in configs]
    for config, out in zip(configs, outs, strict=True):  # so that none is refused after hours
        da.check_size(config, problems.as_pde(da.support.method, task.problem))
        if task.problem.test_sensors is not None and da.VARIANTS[config.variant].branch:
            raise InputError(f"variant {config.variant} cannot read other sensors: take 2, 3 or 5")
        check_folder(out, flags.seeds)

    networks, notes = [], {"columns": train.columns}
    for config, out in zip(configs, outs, strict=True):
        result = da.run_seeds(config, flags.seeds, out, task, flags.checkpoint_every, start, notes)
        networks.append(variant_row(result, out, task))
    simple = [Row(name, "", np.array(errors)) for name, errors in result["yardsticks"].items()]
    say(f"\n{'variant':>13}  channel  seeds     error   centred  training  {COSTS}")
    for row in networks + simple:
        for channel, errors in enumerate(row.errors.T):
            unscored = np.isnan(simple[0].errors[:, channel])  # even for the mean solution
            shown = np.where(unscored, "-", [f"{error:.2e}" for error in errors])
            figures = " ".join(f"{figure:>9}" for figure in shown)
            say(f"{row.name:>13} {channel:>8} {row.seeds:>6} {figures} {row.costs}".rstrip())
    for channel in range(task.problem.output_channels):
        best = min(simple + networks, key=lambda row: row.errors[1, channel])
        if not best.seeds and not np.isnan(best.errors[1, channel]):
            say(f"channel {channel}: no network beat the row '{best.name}'")


def apply_model(flags: argparse.Namespace) -> None:
    target = flags.out / "predictions.npz"
    if target.exists():
        raise InputError(f"{target} exists: change --out")
    if len(flags.files) > 1:
        raise InputError("--predict takes one file")
    plain = vars(parser().parse_args(["FILE"]))
    acting = {"files", "predict", "out", "layout", "decimal", "extrapolate"}
    for name in vars(flags).keys() - acting:
        if getattr(flags, name) != plain.get(name):
            raise InputError(f"{da.flag(name)} does nothing with --predict: drop it")
    model = da.load(flags.predict)
    d = model.problem.box.shape[1]
    *others, new = read(flags.files[0], flags.layout, flags.decimal, labelled=False, d=d)
    if others:
        say("the file has a training set and a test set: predicting the test set")
    match_columns(columns_of(model), new.columns, str(flags.files[0]))
    inputs, points = inputs_at(model.problem.sensors, new), new.points
    if inputs is None:
        say(f"the file's {len(new.sensors)} sensors are at other positions than the model's")
        inputs, model = new.inputs, da.with_sensors(model, new.sensors, flags.extrapolate)
    if points is None:
        saved = sorted(flags.predict.parent.glob("predictions[0-9]*.npz"))
        if not saved or (points := np.load(saved[0])["points"]).ndim == 3:
            raise InputError(f"{flags.files[0]} has no points to predict at: add them")
        say(f"no points given, so taking those of {saved[0]}")
    predicted = da.predict(model, inputs, points, extrapolate=flags.extrapolate)
    flags.out.mkdir(parents=True, exist_ok=True)
    save_predictions(target, predictions=predicted, inputs=inputs, points=points)
    say(f"{target}: (functions, points, channels) = {predicted.shape}")
    if new.values is None or new.values.shape != predicted.shape:
        return
    seen = training_range.trained_on(model, inputs)
    sure = model.training_range.whole_history and (not model.moved or model.moved.includes_old)
    if not sure:
        warn(training_range.CANNOT_TELL)
    if seen.any():
        warn(f"{seen.sum()} of these {len(seen)} functions were trained on, and so are not scored")
    if not seen.all():
        scored = model.u_scale, predicted[~seen], new.values[~seen]
        metrics.say_left_out(metrics.errors(da.support.method, *scored))
        for channel, (error, centred) in enumerate(channel_errors(*scored).T):
            if not np.isnan(error):
                say(f"channel {channel}: error {error:.2e}, centred {centred:.2e}")


def parser() -> argparse.ArgumentParser:
    fixed = "pde", "variant", "train_functions", "condition_weight", "labelled", "boundary"
    about = "Train on your own data, or apply a saved model."
    parser = da.make_parser(about, fixed)
    parser.epilog = "docs/own-data.md gives the defaults, and the layouts of the files."
    parser.set_defaults(out=Path("runs/own-data"), checkpoint_every=1000, start=None)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help=".npz, .mat, or a folder of CSV tables")
    add("--variant", nargs="+", type=int, default=None, help="any of 1 to 5")
    add("--sensor-cycles", type=int, default=None, help="the tokens' fastest wave; 0: the points'")
    add("--inputs-are", choices=["field", "parameters"], default=None, help="one unit, or several")
    add("--test", type=Path, default=None, help="a file of held-out functions")
    add("--holdout", type=float, help="the share held out otherwise (default: 0.2)")
    add("--layout", default=None, help="which reading to take, where a file has several")
    add("--decimal", choices=["point", "comma"], default=None, help="a CSV's decimal mark")
    add("--predict", type=Path, default=None, metavar="CHECKPOINT", help="apply this model to FILE")
    add("--extrapolate", action="store_true", default=False, help="even far beyond its training")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    flags = parser().parse_args(argv)
    return exit_status(lambda: (apply_model if flags.predict else compare)(flags))


if __name__ == "__main__":
    sys.exit(main())
