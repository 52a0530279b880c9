"""What the seeds of one run share, what tells that run from every other, and one seed's work."""

import hashlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import jax
import numpy as np

from solvers import InputError

from . import checkpoints, fingerprints, metrics, problems, sanity_checks, training_range
from .checkpoints import GO_ON, HISTORY, OPTIMIZER, Saved, named, nested_tuples
from .console import say, warn
from .method import Config, Data, Method, Trainer
from .problems import Model, Scale, Task
from .sensors import for_testing
from .validation import adopted, inherited_config, inherited_problem, look_like_parameters


@dataclass(frozen=True, eq=False)
class Job:
    method: Method
    predict: Callable  # (model, a, points) -> u, for one function, unchecked
    model: Model  # with the weights to start from, or else with none
    task: Task
    start: Model | None
    sizes: dict[str, list[float]]  # of the problem's terms
    units: tuple  # by which those are divided

    @property
    def config(self) -> Config:
        return self.model.config

    @cached_property
    def trainer(self) -> Trainer:
        pde, scales = problems.restated(self.method, self.model, self.units)
        return self.method.Trainer(self.config, pde, scales)

    def fresh(self, seed: int) -> Model:
        problem, pde = self.model.problem, problems.as_pde(self.method, self.model.problem)
        channels = problem.input_channels, problem.output_channels
        params = self.model.params or self.method.init_params(self.config, pde, seed, *channels)
        return replace(self.model, params=params)

    @cached_property
    def test(self) -> Data:
        """The test functions, less any that the model trains on."""
        model, test = for_testing(self.model), self.task.test
        seen = training_range.trained_on(model, test.inputs)
        if seen.any():
            warn(f"{seen.sum()} of {len(seen)} test functions are trained on, and so not scored")
        if model.moved and not model.moved.includes_old:
            warn(training_range.CANNOT_TELL)
        return training_range.selected(test, ~seen)

    @cached_property
    def baselines(self) -> dict[str, Any]:
        test, moved = self.test, for_testing(self.model).moved
        test = test._replace(inputs=moved.at_old_sensors(test.inputs)) if moved else test
        return metrics.baselines(self.method, self.model, self.task.train, test)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What each of this run's files records, beside its settings."""
        own, problem = self.config.pde.startswith("own-"), self.model.problem
        names = "constrain summed test_sensors"
        if self.config.loss != "data":
            names += " residual conditions weights unit_free output_scale output_offset"
        code = [getattr(problem, name) for name in names.split() if own]
        found: dict[str, Any] = {"code": fingerprints.of_code(self.method, *code)}
        found["task"] = fingerprints.of_task(self.task) if own else {}
        weights = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(self.start))
        found["start"] = hashlib.sha256(weights).hexdigest()[:8] if self.start else None
        return found | dict(inputs_are=problem.inputs_are, sizes=self.sizes, units=self.units)

    @property
    def name(self) -> str:
        """Of its folder by default. A reader who edits a line, or a problem, gets a new one."""
        sizes = [f"{number:.5g}" for numbers in self.sizes.values() for number in numbers]
        facts = self.config, sizes, *map(self.identity.get, ("start", "code", "inputs_are"))
        return f"{metrics.cell(self.config)}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:8]}"

    def check_same(self, path: Path, saved: dict[str, Any], finished: bool = True) -> None:
        """Refuse the record of another run."""
        found = asdict(checkpoints.config_in(path, saved, type(self.config)))
        found["start"], ours = saved.get("start"), self.identity
        wanted = asdict(self.config) | {"start": ours["start"]}
        if saved.get("task") and ours["task"]:
            del wanted["pde"]
        changes = [f"{k} {found[k]}, not {x}" for k, x in wanted.items() if found[k] != x]
        if other := fingerprints.differences(saved.get("task", {}), ours["task"]):
            changes.append(f"the task has other {', '.join(other)}")
        declared = {saved.get("inputs_are", ours["inputs_are"]), ours["inputs_are"]}
        if "parameters" in declared and len(declared) > 1:
            changes.append(f"its inputs are {saved['inputs_are'] or 'a field'}")
        if edited := fingerprints.differences(saved.get("sizes", {}), self.sizes):
            changes.append(f"the problem was edited: {', '.join(edited)}")
        earlier = saved["format"] < 4 or (saved["format"] == 4 and not finished)  # code unknown
        if not changes and not earlier and saved.get("code") != ours["code"]:
            changes.append("the code has since been edited or upgraded")
        if changes:
            advice = "change --out" if finished else GO_ON
            raise InputError(f"{path} holds another run ({'; '.join(changes)}): {advice}")

    def resumable(self, path: Path | None, seed: int) -> Saved | None:
        """This seed's checkpoint, if it has begun."""
        if not path or not path.exists():
            return None
        saved = checkpoints.read(path, type(self.config))
        if not saved.finished and saved.meta["config"].get("optimizer") == "gauss-newton":
            raise InputError(f"{path} stopped under gauss-newton, which is gone: {GO_ON}")
        self.check_same(path, saved.meta, saved.finished)
        if saved.meta["seed"] != seed:
            raise InputError(f"{path} holds seed {saved.meta['seed']}, not {seed}: change --out")
        if saved.meta["format"] < checkpoints.FORMAT:
            model = replace(self.following(saved.meta).model, params=saved.params())
            saved.check_outputs(self.predict, model)
        return saved

    def following(self, saved: dict[str, Any]) -> Self:
        """This job with the name, scales and units that a checkpoint of it has."""
        a, x, u = (Scale(*each) for each in nested_tuples(saved["scales"]))
        name, units, was = saved["config"]["pde"], nested_tuples(saved.get("units", [])), self.model
        same_scales = (a, x, u) == (was.a_scale, was.x_scale, was.u_scale)
        if same_scales and (name, units) == (was.config.pde, self.units):
            return self
        model = replace(was, config=replace(self.config, pde=name), a_scale=a, x_scale=x, u_scale=u)
        seen = training_range.gained(model, self.task.train, self.start, was.training_range.notes)
        return replace(self, model=replace(model, training_range=seen), units=units)

    def run(self, seed: int, path: Path | None, every: int) -> tuple[Model, dict[str, Any]]:
        saved, problem = self.resumable(path, seed), self.model.problem
        job = self.following(saved.meta) if saved else self
        settled = saved or self.start or problem.inputs_are or job.model.is_benchmark
        settled = settled or np.ndim(job.model.a_scale.size) > 1
        if not settled and look_like_parameters(self.task.train.inputs, problem.sensors):
            raise InputError(
                "one scale would hide some readings. If they are in different units, give "
                "inputs_are='parameters' or --inputs-are parameters; if not, say 'field'"
            )
        if not saved and not len(job.test.inputs):
            raise InputError("every test function is also trained on: hold out others")
        record = dict(seed=seed, train_seconds=0.0, compile_seconds=0.0)
        model = replace(job.model, params=saved.params()) if saved else job.fresh(seed)
        history = checkpoints.under(HISTORY, saved.arrays) if saved else {}
        if saved:
            say(f"seed {seed}: resuming from step {saved.step} of {self.config.steps}")
            record = {name: saved.meta[name] for name in record}
        with jax.enable_x64(model.dtype == np.float64):  # weights go on in their own precision
            if not saved or not saved.finished:
                model = job.train(model, saved, record, history, path, every)
            result = record | job.score(model)
        result |= {name: x for name, x in job.baselines.items() if name.endswith("_error")}
        metrics.warn_if_useless(result, job.config)
        return model, result | {"history": history}

    def score(self, model: Model) -> dict[str, Any]:
        model = for_testing(model)
        predict = partial(training_range.for_each_function, self.predict, model, extrapolate=True)
        return metrics.score(self.method, predict, model, self.units, self.test)

    def train(
        self, model: Model, saved: Saved | None, record: dict, history: dict, path: Path | None,
        every: int,
    ) -> Model:  # fmt: skip
        """Follow the main file's loop. The times go into `record`, the losses into `history`."""
        state, done = self.trainer.first_state(model.params), saved.step if saved else 0
        if saved:
            opt_state = saved.opt_state(state.opt_state)
            state = state._replace(opt_state=opt_state, step=state.step + done)
        data, steps = problems.standardised(model, self.task.train), self.config.steps
        chunk = max(n for n in range(1, 101) if every % n == 0)
        say(f"seed {record['seed']}: compiling")
        clock = perf_counter()
        chunks = self.trainer.start(state, data, record["seed"], chunk)
        record["compile_seconds"] += perf_counter() - clock
        clock = perf_counter()
        for state, losses in chunks:
            record["train_seconds"] += perf_counter() - clock
            before, done, model = done, int(state.step), replace(model, params=state.params)
            for name, values in losses.items():
                if name not in history:
                    history[name] = np.zeros(steps, np.float32)
                history[name][before:done] = values
            if not all(np.isfinite(x).all() for x in jax.device_get(jax.tree.leaves(model))):
                raise FloatingPointError(f"the gradient is not finite at step {done}")
            if path and (done // every > before // every or done == steps):
                arrays = named(state.opt_state, OPTIMIZER) | named(history, HISTORY)
                arrays["state/step"] = np.int32(done)
                checkpoints.save(path, self.predict, model, self.identity | record, arrays)
            clock = perf_counter()
        return model


def plan(
    method: Method, predict: Callable, config: Config, task: Task | None = None,
    start: Model | None = None, notes: Mapping[str, Any] | None = None,
) -> Job:  # fmt: skip
    """Check what is asked for, then make what the seeds of a run share."""
    plain = {name: x.item() for name, x in asdict(config).items() if isinstance(x, np.generic)}
    config = replace(inherited_config(config, start) if start else config, **plain)
    own, physics = task is not None, config.loss != "data"
    if task:
        config, task = adopted(config, task)
    problem = task.problem if task else problems.of_pde(method.pde_for(config))
    problem = inherited_problem(problem, start) if start else problem
    method.check_size(config, pde := problems.as_pde(method, problem))
    on_grid = physics and "index" in dict(problem.query_encoding)
    if on_grid and "cross" in method.init_params(config, pde, 0, 1, 1):
        raise InputError("a model defined on its grid only has no derivatives: use --loss data")

    if task:
        scales = problems.fitted_scales(problem, task.train, physics)
    else:
        with ThreadPoolExecutor() as other_core:  # the first `init_params` compiles for seconds
            other_core.submit(method.init_params, config, pde, 0, 1, 1)
            task = Task(problem, *method.data_sets(config, False))
        found = [(x,) for x in method.measure_scales(method.pde_for(config), task.train, physics)]
        scales = Scale(*found[:2]), problems.unit_box(problem.box), Scale(*found[2:4])
    if start:
        if (np.equal(start.u_scale.size, 0) & np.not_equal(scales[2].size, 0)).any():
            raise InputError("the model to start from takes a channel to be constant: train anew")
        scales = start.a_scale, start.x_scale, start.u_scale
    if not any(scales[2].size):
        raise InputError("the values never vary, so there is nothing to learn")
    model = Model(start.params if start else {}, config, problem, *scales, method.one_head, None)
    model = replace(model, training_range=training_range.gained(model, task.train, start, notes))
    with problems.traced_anew(own and (physics or problem.constrain)):
        if own and problem.sanity_checks:
            sanity_checks.check(method, model, task.train.inputs)
        sizes = problems.typical_sizes(problem, task.train.inputs, physics) if own else {}
    # Terms in different units cannot be added, so those of a `unit_free` problem are divided.
    divided = [name for name in sizes if name != "constrain" and problem.unit_free]
    units = tuple((name, tuple(size or 1.0 for size in sizes[name])) for name in divided)
    return Job(method, predict, model, task._replace(problem=problem), start, sizes, units)
