"""Training to the end, with progress lines, checkpoints and a watch for numbers that blow up."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

import jax
import numpy as np

from .console import PATIENCE, busy, say

History = dict[str, np.ndarray]  # each loss term, at each step


def on_device(state: Any) -> Any:
    """With the same types whether it is new or resumed, so that one compiled program serves."""
    return jax.device_put(jax.tree.map(np.asarray, state))


def warm_up(take_steps: Callable, state: Any, step: int, switch: int) -> dict[bool, float]:
    """Compile the phases that are left, side by side. Returns the seconds of a stretch of each."""

    def seconds(first: int) -> float:
        pending = take_steps(state, step=first, stop=0)  # returns once it is compiled
        clock = perf_counter()
        jax.block_until_ready(pending)
        return perf_counter() - clock

    firsts = {first >= switch: first for first in (step, max(step, switch))}
    firsts = {phase: first for phase, first in firsts.items() if first < state.model.config.steps}
    with busy("compiling"), ThreadPoolExecutor() as threads:
        return dict(zip(firsts, threads.map(seconds, firsts.values()), strict=True))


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


def train(
    take_steps: Callable,
    stretch: int,
    switch: int,
    state: Any,
    record: dict[str, Any],
    save: Callable | None,
    every: int,
) -> Any:
    """The last state. The losses and the times go into `record`."""
    steps, step, history = state.model.config.steps, int(state.step), record["history"]
    state = on_device(state)
    if step == steps:
        return state
    clock = perf_counter()
    pace = warm_up(take_steps, state, step, switch)  # by whether the stretch is of the finish
    record["compile_seconds"] = perf_counter() - clock

    shown, shown_at, first = step, perf_counter(), True
    while step < steps:
        start, finishing = step, step >= switch
        # Queue about a second's work before waiting for any of it, so that a GPU is kept busy.
        stretches = 1 if first else int(np.clip(1 / pace[finishing], 1, 1 + steps // 20 // stretch))
        step = min(start + stretches * stretch, steps if finishing else switch)
        step = min(step, (start // every + 1) * every) if save else step
        clock, losses = perf_counter(), []
        for at in range(start, step, stretch):
            state, terms = take_steps(state, step=at, stop=step)
            losses.append(terms)
        losses = jax.device_get(losses)
        seconds = perf_counter() - clock
        record["train_seconds"] += seconds
        pace[finishing] = seconds / len(losses)
        for name in losses[0]:
            taken = np.concatenate([terms[name] for terms in losses])[: step - start]
            history.setdefault(name, np.zeros(steps, np.float32))[start:step] = taken

        due = step in (switch, steps) or (save and step % every == 0)
        if not finishing:  # the finish has a guard of its own
            _check_finite(history, start, step, state.model if due else None)
        if save and due:
            save(state, record)
        overdue = perf_counter() - shown_at > PATIENCE
        if first or overdue or step == switch or 20 * step // steps > 20 * shown // steps:
            means = "  ".join(f"{k} loss {x[shown:step].mean():.2e}" for k, x in history.items())
            left = {False: max(switch - step, 0), True: steps - max(switch, step)}
            seconds_left = sum(pace[phase] * left[phase] / stretch for phase in pace)
            say(f"step {step:>6}/{steps}  {means}  {seconds_left:.0f} s left")
            shown, shown_at, first = step, perf_counter(), False
        if step == switch < steps:
            say("finishing with Gauss-Newton steps")
    return state
