"""Training to the end, with progress lines, checkpoints and a watch for numbers that blow up."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple

import jax
import numpy as np

from .console import PATIENCE, busy, say
from .host import one_lapack_thread

History = dict[str, np.ndarray]  # each loss term, at each step


class Loop(NamedTuple):
    """The main file's ways to train, with a run's data and key filled in."""

    take_steps: Callable  # (state, step, stop) -> the state after one stretch, and its losses
    stretch: int
    switch: int  # the first step of the finish
    judge: Callable  # state -> state
    judged_steps: list[int]
    held_back_loss: Callable  # of a model


def on_device(state: Any) -> Any:
    """With the same types whether it is new or resumed, so that one compiled program serves."""
    return jax.device_put(jax.tree.map(np.asarray, state))


def warm_up(loop: Loop, state: Any, step: int) -> dict[bool, Future]:
    """Begin to compile the phases that are left. Each then gives the seconds of a stretch."""

    def seconds(first: int) -> float:
        if first >= loop.switch:
            loop.held_back_loss(state.model)
        pending = loop.take_steps(state, step=first, stop=first + 1)  # returns once it is compiled
        clock = perf_counter()
        jax.block_until_ready(pending)
        return perf_counter() - clock

    firsts = {first >= loop.switch: first for first in (max(step, loop.switch), step)}
    steps, threads = state.model.config.steps, ThreadPoolExecutor()
    paces = {phase: threads.submit(seconds, k) for phase, k in firsts.items() if k < steps}
    threads.shutdown(wait=False)
    return paces


def _check_finite(history: History, start: int, stop: int, model: Any) -> None:
    finite = np.isfinite([losses[start:stop] for losses in history.values()]).all(axis=0)
    if finite.all() and all(np.isfinite(x).all() for x in jax.tree.leaves(model)):
        return
    at = stop if finite.all() else start + int(finite.argmin()) + 1
    terms = [name for name in history if not np.isfinite(history[name][at - 1])]
    what = f"the {' and the '.join(terms)} term" if terms else "the gradient"
    advice = "look for a log, root or division that is undefined for some u"
    advice = advice if at == 1 else f"lower --learning-rate, or {advice}"
    raise FloatingPointError(f"{what} is not finite at step {at}: {advice}")


def show_terms(mismatches: Callable, model: Any, data: Any) -> None:
    """A mismatch that broadcasts by mistake shows here, as more numbers than were meant."""
    if model.config.loss != "data":
        terms = jax.eval_shape(lambda: mismatches(model, data, 0, jax.random.key(0), 1))
        say("; ".join(f"{name}: size {r.size} at each point" for name, r in terms.items()))


def _finish_record(memory: Any) -> dict[str, Any]:
    return {
        "gain": float(memory.gain),
        "setbacks": int(memory.setbacks),
        "failed_factorisations": int(memory.unsolved),
        "muon_from_step": int(memory.given_up) or None,
    }


def _judged_aloud(loop: Loop, state: Any) -> Any:
    before, state = state.optimizer, on_device(loop.judge(state))
    after = state.optimizer
    if after.setbacks > before.setbacks:
        cause = (
            f"{after.unsolved} factorisations have failed" if after.unsolved else "the loss rose"
        )
        say(f"{cause}: going back to the best model, with more damping")
    if after.given_up > before.given_up:
        say("the finish does not help here, so Muon takes its remaining time")
    return state


def _take(loop: Loop, state: Any, start: int, stop: int, history: History) -> Any:
    """Queue all of these steps before waiting for any, so that a GPU is kept busy."""
    losses = []
    for step in range(start, stop, loop.stretch):
        state, terms = loop.take_steps(state, step=step, stop=stop)
        losses.append(terms)
    losses = jax.device_get(losses)
    for name in losses[0]:
        if name not in history:
            history[name] = np.zeros(state.model.config.steps, np.float32)
        history[name][start:stop] = np.hstack([terms[name] for terms in losses])[: stop - start]
    return state


@one_lapack_thread()
def train(loop: Loop, state: Any, record: dict, save: Callable | None, every: int) -> Any:
    """The last state. The losses, the times and what became of the finish go into `record`."""
    steps, switch, history = state.model.config.steps, loop.switch, record["history"]
    step = shown = int(state.step)
    state, shown_at = on_device(state), -np.inf
    compiling = warm_up(loop, state, step)  # the finish goes on compiling while Muon trains
    pace: dict[bool, float] = {}  # seconds a stretch, by whether it is of the finish

    with busy("training"):
        while step < steps:
            for phase in [k for k in compiling if compiling[k].done() or k == (step >= switch)]:
                clock = perf_counter()
                with busy("compiling"):
                    pace[phase] = compiling.pop(phase).result()
                record["compile_seconds"] += perf_counter() - clock

            start, finishing, clock = step, step >= switch, perf_counter()
            stretches = int(np.clip(1 / pace[finishing], 1, 1 + steps // 20 // loop.stretch))
            pauses = [start + stretches * loop.stretch, switch, steps, *loop.judged_steps]
            pauses += [(start // every + 1) * every] if save else []
            step = min(pause for pause in pauses if pause > start)
            state = _take(loop, state, start, step, history)
            pace[finishing] = (perf_counter() - clock) / math.ceil((step - start) / loop.stretch)
            if step in loop.judged_steps:
                state = _judged_aloud(loop, state)
            record["train_seconds"] += perf_counter() - clock

            due = step in (switch, steps) or (save and step % every == 0)
            if not finishing:  # the finish has a guard of its own
                _check_finite(history, start, step, state.model if due else None)
            if save and due:
                save(state, record)
            overdue = perf_counter() - shown_at > PATIENCE - 2
            if overdue or step == switch or 20 * step // steps > 20 * shown // steps:
                means = "  ".join(
                    f"{k} loss {x[shown:step].mean():.2e}" for k, x in history.items()
                )
                left = {False: max(switch - step, 0), True: steps - max(switch, step)}
                seconds = sum(pace[phase] * left[phase] / loop.stretch for phase in pace)
                over = "over " if compiling else ""
                say(f"step {step:>6}/{steps}  {means}  {over}{seconds:.0f} s left")
                shown, shown_at = step, perf_counter()
            if step == switch < steps:
                say("finishing with Gauss-Newton steps")
    if state.model.config.optimizer == "gauss-newton":
        record["finish"] = _finish_record(state.optimizer) if switch < steps else None
    return state
