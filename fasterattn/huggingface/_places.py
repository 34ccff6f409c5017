"""What each module of a converted model knows of that model."""

import weakref
from typing import Any, NamedTuple

from torch.nn import Module
from transformers import PreTrainedConfig

from fasterattn._core.settings import EXACT, Settings

PLACE = "_fasterattn_place"


class Family:
    """What the modules of one converted model share."""

    root: "weakref.ref[Any] | None" = None  # a pickle of one layer must not hold the whole model
    left_for: str | None = None  # another implementation, which the user has chosen

    def __init__(self, earlier: list[tuple[PreTrainedConfig, str | None]]) -> None:
        self.earlier = earlier  # each config, and the implementation that `revert` gives it

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "root"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from fasterattn.huggingface import register

        register()  # the model may be arriving in a new process
        vars(self).update(state)


class Place(NamedTuple):
    family: Family
    settings: dict[str, Any]  # the fields of `Settings`, of which a pickle may lack the newest
    follows_flags: bool  # with no mask, `is_causal` decides, as on SDPA; eager attention ignores it


def place_of(module: Any) -> Place | None:
    return module.__dict__.get(PLACE)  # a module is slow to find nothing by getattr


def settings_of(module: Any, otherwise: Settings = EXACT) -> Settings:
    place = place_of(module)
    return otherwise if place is None else Settings(**{**EXACT._asdict(), **place.settings})


def holder_of(module: Module) -> Any:
    """The converted model that holds `module`, or is it; or None."""
    place = place_of(module)
    root = place.family.root() if place and place.family.root else None
    return root if root is not None and any(x is module for x in root.modules()) else None
