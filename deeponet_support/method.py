"""The main file's definitions, as this package is handed them.

The package never imports that file, except for mypy, because the one that runs may be a reader's
edited or renamed copy. These are all the names that such a copy must keep.
"""

from typing import TYPE_CHECKING

import jax

if TYPE_CHECKING:
    from collections.abc import Callable

    from jax import Array

    import deeponet_attention as da


class Method:
    def __init__(self, definitions: dict[str, object]) -> None:
        self.__dict__ = definitions

    def forget_compiled(self) -> None:
        """JAX keeps every program that it has compiled, with the code and constants of that time.

        Dropping ours frees their memory, and makes the next call use the code as it now is.
        """
        for definition in list(vars(self).values()):
            if isinstance(definition, jax.stages.Wrapped):
                definition.clear_cache()  # type: ignore[attr-defined]

    if TYPE_CHECKING:
        map_coordinates: Callable
        apply: Callable[[da.Model, Array, Array], Array]
        held_back_loss: Callable[[da.Model, da.Data, Array], tuple[Array, Array]]
        BENCHMARKS = da.BENCHMARKS
        ENCODINGS = da.ENCODINGS
        MANY_SENSORS = da.MANY_SENSORS
        STRETCH = da.STRETCH
        VARIANTS = da.VARIANTS
        Config = da.Config
        Data = da.Data
        Model = da.Model
        Problem = da.Problem
        Scale = da.Scale
        State = da.State
        attention = staticmethod(da.attention)
        batch_loss = staticmethod(da.batch_loss)
        begin_finish = staticmethod(da.begin_finish)
        benchmark = staticmethod(da.benchmark)
        channel_scale = staticmethod(da.channel_scale)
        configure = staticmethod(da.configure)
        decode = staticmethod(da.decode)
        derivatives = staticmethod(da.derivatives)
        descent_steps = staticmethod(da.descent_steps)
        encode = staticmethod(da.encode)
        finishing_step = staticmethod(da.finishing_step)
        first_state = staticmethod(da.first_state)
        init_params = staticmethod(da.init_params)
        init_variant = staticmethod(da.init_variant)
        layer_norm = staticmethod(da.layer_norm)
        mismatches = staticmethod(da.mismatches)
        movable = staticmethod(da.movable)
        network = staticmethod(da.network)
        new_model = staticmethod(da.new_model)
        optimizer_for = staticmethod(da.optimizer_for)
        physics_mismatches = staticmethod(da.physics_mismatches)
        problem_for = staticmethod(da.problem_for)
        relative_errors = staticmethod(da.relative_errors)
        seed_keys = staticmethod(da.seed_keys)
        self_attention = staticmethod(da.self_attention)
        standardised = staticmethod(da.standardised)
        train = staticmethod(da.train)
        unit_box = staticmethod(da.unit_box)
        zero_on_the_edge = staticmethod(da.zero_on_the_edge)
