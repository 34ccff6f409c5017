"""A model's settings as an entry of its config, which `save_pretrained` stores:

    "fasterattn": {"top_k": null, "unpad": true, "parts": {"model.layers.0": {"top_k": 64}}}

A part is a module, with all within it. A setting that is left out has its default, and a model with
only those has no such entry.
"""

from collections.abc import Iterator
from typing import Any

from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from fasterattn._adapters.unpadded import switch
from fasterattn._core import checks
from fasterattn._core.settings import EXACT, Settings
from fasterattn.huggingface._places import settings_of

_ENTRY, _PARTS, _UNPAD = "fasterattn", "parts", "unpad"


def write(root: PreTrainedModel) -> None:
    """From the modules to the config of each model in `root`, as any may be saved alone."""
    models = [model for model in root.modules() if isinstance(model, PreTrainedModel)]
    for model in reversed(models):  # so that the outermost has the last word on a shared config
        whole = settings_of(model, EXACT)
        parts = {path: own._asdict() for path, own in _changes(model, _base_path(model), whole)}
        others = {name: x for name, x in ((_UNPAD, switch.is_on(model)), (_PARTS, parts)) if x}
        vars(model.config)[_ENTRY] = whole._asdict() | others
        if whole == EXACT and not others:
            erase(model.config)


def read(model: PreTrainedModel) -> dict[Module, Settings]:
    """Those of the model and of its parts. A config.json may have been edited."""
    stored = vars(model.config).get(_ENTRY, {})
    try:
        whole = EXACT._replace(
            **{name: x for name, x in stored.items() if name not in (_PARTS, _UNPAD)}
        ).checked()
        unpads(model.config)
        parts = {path: EXACT._replace(**x).checked() for path, x in stored.get(_PARTS, {}).items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f'the config\'s "{_ENTRY}" is {stored!r}, expected {EXACT._asdict()} with other '
            f'values, and perhaps the same for each of its "{_PARTS}" ({error})'
        ) from None
    paths = model.named_modules(prefix=_base_path(model))
    return {model: whole} | {module: parts[path] for path, module in paths if path in parts}


def unpads(config: PreTrainedConfig) -> bool:
    return checks.flag(_UNPAD, vars(config).get(_ENTRY, {}).get(_UNPAD, False))


def erase(config: PreTrainedConfig) -> None:
    vars(config).pop(_ENTRY, None)


def has_settings(config: Any) -> bool:
    return _ENTRY in config.__dict__


def has_parts(config: PreTrainedConfig) -> bool:
    return _PARTS in vars(config).get(_ENTRY, ())


def _base_path(model: PreTrainedModel) -> str:
    """Paths start with the prefix either way, so that a model may be loaded with another head."""
    return model.base_model_prefix if model.base_model is model else ""


def _changes(module: Module, path: str, settings: Settings) -> Iterator[tuple[str, Settings]]:
    for name, child in module.named_children():
        # The private names of FSDP's, checkpointing's and the compiler's wrappers are not saved.
        within = path if name.startswith("_") else f"{path}.{name}".removeprefix(".")
        if (own := settings_of(child, settings)) != settings:
            yield within, own
        yield from _changes(child, within, own)
