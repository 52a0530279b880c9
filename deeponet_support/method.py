"""All that this package takes from the main file. A copy of that file must keep these names.

The package never imports it, because the one that runs may be a reader's edited or renamed copy.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deeponet_attention import PDE, Config, Data, Scales, Trainer
else:
    PDE = Config = Data = Scales = Trainer = Any


class Method:
    check_size: Callable[[Config, PDE], None]
    configure: Callable[..., Config]
    data_sets: Callable[[Config, bool], tuple[Data, Data]]
    derivatives: Callable[[Callable, Any], tuple[Any, list, list]]
    init_params: Callable[[Config, PDE, int, int, int], dict[str, Any]]
    interpolate: Callable[[Any, Any], Any]
    measure_scales: Callable[[PDE, Data, bool], Scales]
    one_head: Callable[[Any, Any, Any], Any]
    operator_for: Callable[..., Callable]
    pde_for: Callable[[Config], PDE]
    relative_errors: Callable[[Any, Any], Any]
    PDE: type[PDE]
    Config: type[Config]
    Data: type[Data]
    Scales: type[Scales]
    Trainer: type[Trainer]

    def __init__(self, definitions: dict[str, Any]) -> None:
        self.__dict__ = definitions  # not a copy: a notebook may replace one between two runs
