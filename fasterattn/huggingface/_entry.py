"""The way into one converted model: its own `forward`, which tells the layers what was asked.

Many architectures drop keywords on the way down.
"""

from typing import Any

from torch.nn import Module
from transformers import GenerationMixin, PreTrainedModel

from fasterattn._adapters import stand_in
from fasterattn._adapters.stand_in import Arguments, Keywords
from fasterattn._adapters.unpadded import switch
from fasterattn.huggingface import _architectures, _batches, _places, _stored, _unpadded_batches
from fasterattn.huggingface._calls import NAME, PADDED, Call, running


class Entry(stand_in.StandIn):
    def __init__(self, model: Module, name: str, within: stand_in.Within) -> None:
        super().__init__(model, name, within)
        self.names = self.names or ("input_ids",)  # if it takes *args
        self.family: _places.Family | None = None  # if the model is its root
        self.is_transformers = _architectures.is_transformers(type(model))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"kept": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.family is not None:
            self.family.root = self.reference

    def _refer_to(self, model: Module) -> None:
        super()._refer_to(model)
        # Users call these on a model that nothing else holds. Few models have them.
        self.kept = model if self.__name__ in ("generate", "save_pretrained") else None


def attach(model: PreTrainedModel) -> Entry:
    """Returns the entry of `forward`."""
    if getattr(type(model), "generate", GenerationMixin.generate) is not GenerationMixin.generate:
        stand_in.attach(model, "generate", _generate, Entry)
    if _stored.has_parts(model.config):
        stand_in.attach(model, "save_pretrained", _save, Entry)
    return stand_in.attach(model, "forward", _forward, Entry)


def _forward(entry: Entry, model: Any, arguments: Arguments, keywords: Keywords) -> Any:
    outer = running.call
    config = model.config.__dict__  # a config's own attribute lookup is slow
    if config.get("_attn_implementation_internal") != NAME and not _is_ours_again(model, outer):
        return entry.method(model)(*arguments, **keywords)

    given = entry.by_name(arguments, keywords)
    wants_weights = given.get("output_attentions")
    if wants_weights is None:  # a model within another inherits what it is not told
        wants_weights = config.get("_output_attentions") or (outer and outer.wants_weights)
    offsets, changes = _batches.prepare(model, entry.names, given, outer)
    unpadding = None
    if switch.is_on(model):
        is_packed = offsets is not None or bool(changes)
        unpadding = (
            PADDED if is_packed else _unpadded_batches.plan(model, entry.names, given, outer)
        )
    # A model made of towers has layers of its own only for what is not text.
    is_text = offsets is not None and getattr(model.config, "text_config", None) is None
    place = _places.place_of(model)
    running.call = Call(
        _places.settings_of(model),
        place is None or place.follows_flags,
        bool(wants_weights),
        (*(outer.keywords if outer else ()), *given, *changes),
        offsets if is_text else None,
        offsets,
        entry.is_transformers,
        given.get("attention_mask"),
        unpadding,
    )
    try:
        output = entry.run(model, arguments, keywords, changes)
    finally:
        running.call = outer
    return output if offsets is None else _batches.finish(model, given, offsets, output, outer)


def _is_ours_again(model: PreTrainedModel, outer: Call | None) -> bool:
    """For a config that names another implementation, perhaps by other code's assignment."""
    place, name = _places.place_of(model), model.config._attn_implementation
    if place is None or name == place.family.left_for:
        return False
    if running.generating is model.config:
        model.config._attn_implementation_internal = NAME
        return True
    if outer is None and _stored.has_settings(model.config):
        raise ValueError(
            f'the config of {type(model).__name__} now names the implementation "{name}", so '
            "fasterattn's settings would be lost; call fasterattn.convert(model, top_k=...) again, "
            "or fasterattn.revert(model). To build another model, give it a copy of the config"
        )
    return False


def _generate(entry: Entry, model: Any, arguments: Arguments, keywords: Keywords) -> Any:
    """Whisper's switches to eager attention for its weights, which ours gives too."""
    before = running.generating
    running.generating = model.config if model.config._attn_implementation == NAME else None
    try:
        return entry.method(model)(*arguments, **keywords)
    finally:
        running.generating = before


def _save(entry: Entry, model: Any, arguments: Arguments, keywords: Keywords) -> Any:
    """Layers may have been removed or moved since their paths were written."""
    _stored.write(model)
    return entry.method(model)(*arguments, **keywords)
