"""Follow the main file's `train`, with progress lines, checkpoints and a watch for blow-ups."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from time import perf_counter
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from solvers import one_lapack_thread

from .console import PATIENCE, busy, say
from .flags import Diverged
from .host import meanwhile
from .method import Method

if TYPE_CHECKING:
    from deeponet_attention import Data, Finish, Model, State

History = dict[str, np.ndarray]  # each loss term, at each step


def on_device(state: State) -> State:
    """With the same types whether it is new or resumed, so that one compiled program serves."""
    return jax.device_put(jax.tree.map(np.asarray, state))


def warm_up(method: Method, state: State, data: Data, key: Array) -> dict[bool, Future]:
    """Begin to compile the phases that are left. Each then gives the seconds of a stretch."""
    step, switch = int(state.step), method.descent_steps(state.model.config)

    def seconds(first: int) -> float:
        if first >= switch:
            method.held_back_loss(state.model, data, key)
        trial = method.train(on_device(state._replace(step=first)), data, key, 1)
        pending = next(trial)  # it returns once it is compiled
        clock = perf_counter()
        jax.block_until_ready(pending)
        return perf_counter() - clock

    firsts = {first >= switch: first for first in (max(step, switch), step)}
    steps = state.model.config.steps
    return {phase: meanwhile(seconds, first) for phase, first in firsts.items() if first < steps}


def _check_finite(history: History, start: int, stop: int, model: Model | None) -> None:
    finite = np.isfinite([losses[start:stop] for losses in history.values()]).all(axis=0)
    if finite.all() and all(np.isfinite(x).all() for x in jax.tree.leaves(model)):
        return
    at = stop if finite.all() else start + int(finite.argmin()) + 1
    terms = [name for name in history if not np.isfinite(history[name][at - 1])]
    what = f"the {' and the '.join(terms)} term" if terms else "the gradient"
    advice = "look for a log, root or division that is undefined for some u"
    advice = advice if at == 1 else f"lower --learning-rate, or {advice}"
    raise Diverged(f"{what} is not finite at step {at}: {advice}")


def _finish_record(memory: Finish) -> dict[str, Any]:
    return {
        "gain": float(memory.gain),
        "setbacks": int(memory.setbacks),
        "failed_factorisations": int(memory.unsolved),
        "muon_from_step": int(memory.given_up) or None,
    }


def _finish_news(before: dict[str, Any], after: dict[str, Any]) -> None:
    if after["setbacks"] > before.get("setbacks", 0):
        failed = after["failed_factorisations"]
        cause = f"{failed} factorisations have failed" if failed else "the loss rose"
        say(f"{cause}: going back to the best model, with more damping")
    if after["muon_from_step"] and not before.get("muon_from_step"):
        say("the finish does not help here, so Muon takes its remaining time")


def _note(history: History, losses: list[dict], taken: slice, steps: int) -> None:
    losses = jax.device_get(jax.block_until_ready(losses))
    for name in losses[0]:
        if name not in history:
            history[name] = np.zeros(steps, np.float32)
        history[name][taken] = np.hstack([terms[name] for terms in losses])


@one_lapack_thread()
def follow(
    method: Method, state: State, data: Data, key: Array, record: dict[str, Any],
    save: Callable[[State], None], every: int,
) -> State:  # fmt: skip
    """The last state. The losses, the times and what became of the finish go into `record`."""
    config, history = state.model.config, record["history"]
    steps, switch = config.steps, method.descent_steps(config)
    step = shown = int(state.step)
    state, shown_at = on_device(state), -np.inf
    finish = _finish_record(state.optimizer) if step > switch else {}
    compiling = warm_up(method, state, data, key)  # the finish goes on compiling while Muon trains
    pace: dict[bool, float] = {}  # seconds a stretch, by whether it is of the finish
    stretches = method.train(state, data, key, every)

    with busy("training"):
        while step < steps:
            for phase in [k for k in compiling if compiling[k].done() or k == (step >= switch)]:
                clock = perf_counter()
                with busy("compiling"):
                    pace[phase] = compiling.pop(phase).result()
                record["compile_seconds"] += perf_counter() - clock

            # Queue a second's worth of stretches before waiting for any, to keep a GPU busy.
            start, finishing, clock = step, step >= switch, perf_counter()
            count = int(np.clip(1 / pace[finishing], 1, 1 + steps // 20 // method.STRETCH))
            losses: list[dict] = []
            due = False
            while len(losses) < count and not due:
                step, state, terms = next(stretches)
                losses.append(terms)
                due = step in (switch, steps) or step % every == 0
            _note(history, losses, slice(start, step), steps)
            pace[finishing] = (perf_counter() - clock) / len(losses)
            record["train_seconds"] += perf_counter() - clock

            if finishing:  # it has a guard of its own
                before, finish = finish, _finish_record(state.optimizer)
                _finish_news(before, finish)
            else:
                _check_finite(history, start, step, state.model if due else None)
            if due:
                save(state)
            overdue = perf_counter() - shown_at > PATIENCE - 2
            if overdue or step == switch or 20 * step // steps > 20 * shown // steps:
                means = [f"{name} loss {x[shown:step].mean():.2e}" for name, x in history.items()]
                left = {False: max(switch - step, 0), True: steps - max(switch, step)}
                seconds = sum(pace[phase] * left[phase] / method.STRETCH for phase in pace)
                over = "over " if compiling else ""
                say(f"step {step:>6}/{steps}  {'  '.join(means)}  {over}{seconds:.0f} s left")
                shown, shown_at = step, perf_counter()
            if step == switch < steps:
                say("finishing with Gauss-Newton steps")
    if config.optimizer == "gauss-newton":
        record["finish"] = finish or None
    return state
