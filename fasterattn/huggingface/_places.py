"""Where a converted model keeps its settings, and how a layer finds its own.

They are the entry `fasterattn` of the config, so that `save_pretrained` stores them:

    {"top_k": 64, "parts": {"model.layers.0": {"top_k": null}}}

The longest part that holds a layer counts. A model with default settings has no such entry.
"""

import weakref
from typing import Any, NamedTuple

from torch.nn import Module
from transformers import PreTrainedConfig

from fasterattn._core.settings import EXACT, Settings

PLACE, ENTRY, _PARTS = "_fasterattn_place", "fasterattn", "parts"


class Family:
    """What the modules of one converted model share."""

    root: "weakref.ref[Any] | None" = None  # a pickle of one layer must not hold the whole model
    left_for: str | None = None  # the implementation that `set_attn_implementation` chose since

    def __init__(self, earlier: list[tuple[PreTrainedConfig, str | None]]) -> None:
        self.earlier = earlier  # each config, and the implementation that `revert` gives it

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "root"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from fasterattn.huggingface import register

        register()  # the model may be arriving in a new process
        vars(self).update(state)


class Place(NamedTuple):
    """Each module of a converted model has one."""

    family: Family
    # The config of each model that holds the module, outermost first, and the module's path there.
    # Each of those models may be saved alone.
    homes: tuple[tuple[Any, str], ...]
    follows_flags: bool  # with no mask, `is_causal` decides, as on SDPA; eager attention ignores it


def place_of(module: Any) -> Place | None:
    return module.__dict__.get(PLACE)  # a module is slow to find nothing by getattr


def settings_of(module: Any) -> Settings:
    place = place_of(module)
    config, path = place.homes[0] if place else (getattr(module, "config", None), "")
    stored = None if config is None else config.__dict__.get(ENTRY)
    if stored is None:
        return EXACT
    holding = [part for part in stored.get(_PARTS, ()) if _holds(part, path)]
    if holding:
        stored = stored[_PARTS][max(holding)]
    return Settings(*[stored.get(name, default) for name, default in EXACT._asdict().items()])


def has_settings(config: PreTrainedConfig) -> bool:
    return ENTRY in config.__dict__


def store(config: Any, path: str, settings: Settings) -> None:
    """For the part at `path`, and all within it. An empty path is the whole model."""
    stored = settings._asdict()
    if path:
        whole = vars(config).get(ENTRY, EXACT._asdict())
        parts = {x: each for x, each in whole.get(_PARTS, {}).items() if not _holds(path, x)}
        stored = whole | {_PARTS: parts | {path: stored}}
    vars(config)[ENTRY] = stored
    if stored == EXACT._asdict():
        del vars(config)[ENTRY]


def check(config: PreTrainedConfig) -> None:
    """A config.json may have been edited, or written by a later release."""
    stored = vars(config).get(ENTRY, {})
    try:
        whole = {name: value for name, value in stored.items() if name != _PARTS}
        for each in (whole, *stored.get(_PARTS, {}).values()):
            EXACT._replace(**each).checked()
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f'the config\'s "{ENTRY}" is {stored!r}, expected {EXACT._asdict()} with other values, '
            f'and perhaps the same for each of its "{_PARTS}" ({error})'
        ) from None


def child_path(path: str, name: str) -> str:
    """The wrappers of FSDP, checkpointing and the compiler have private names, and do not count."""
    return path if name.startswith("_") else f"{path}.{name}".removeprefix(".")


def holder_of(module: Module) -> Module | None:
    """The converted model that holds `module`, or is it."""
    place = place_of(module)
    root = place and place.family.root and place.family.root()
    is_held = isinstance(root, Module) and any(each is module for each in root.modules())
    return root if is_held else None  # type: ignore[return-value]


def _holds(part: str, path: str) -> bool:
    return f"{path}.".startswith(f"{part}.")
