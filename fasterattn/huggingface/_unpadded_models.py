"""Which models `unpad=True` takes, and which of their modules then run on packed tokens."""

import json
from collections.abc import Iterator
from importlib import resources

from torch.nn import Module, ModuleList
from transformers import PreTrainedModel

from fasterattn._adapters.unpadded import switch, tokenwise
from fasterattn.huggingface import _architectures, _finding, _unpadded_layers
from fasterattn.huggingface._architectures import author_of_forward, is_transformers

_STORED = json.loads((resources.files(__package__) / "unpadded.json").read_text("utf-8"))
# The classes that gave their own results in the sweep.
TABLE = {name for names in _STORED["models"].values() for name in names}


def turn_on(root: PreTrainedModel) -> None:
    for model in _models(root):
        switch.turn_on(model)
        for layer in layers_of(model):
            switch.turn_on(layer, _unpadded_layers.run_layer)
        if known_class(model) and (head := model.get_output_embeddings()) is not None:
            switch.turn_on(head, _unpadded_layers.run_head)


def turn_off(root: PreTrainedModel) -> None:
    for module in root.modules():
        switch.turn_off(module)


def refusal(root: PreTrainedModel) -> str | None:
    if reason := next(filter(None, map(obstacle, _models(root))), None):
        return reason
    has_layers = any(any(layers_of(model)) for model in _models(root) if known_class(model))
    return None if has_layers else f"{type(root).__name__} holds none of transformers' models"


def obstacle(model: PreTrainedModel) -> str | None:
    """For its own layers and head. The table is of default configs, so settings count too."""
    cls, config = known_class(model), model.config
    if cls is None:  # the user's, which may hold models of transformers
        return None
    if cls.__name__ not in TABLE:
        return (
            f"{cls.__name__} reads its padding, mixes tokens outside attention, or was not tested"
        )
    if _architectures.is_recurrent(config):
        return f"{cls.__name__} has recurrent or convolutional layers"
    if getattr(config, "chunk_size_feed_forward", 0):
        return "its config sets chunk_size_feed_forward, which must divide the length"
    if getattr(getattr(model, "sequence_summary", None), "summary_type", "first") != "first":
        return "its config's summary_type reads the padding"
    layers = [*layers_of(model)]
    if layers and not is_transformers(author_of_forward(type(model))):
        return f"{type(model).__name__} has a forward of its own, which may read the padding"
    return next(filter(None, map(tokenwise.obstacle, layers)), None)


def known_class(model: PreTrainedModel) -> type | None:
    """The model of transformers that it is, or extends."""
    known = (cls for cls in type(model).__mro__ if is_transformers(cls))
    return next((cls for cls in known if not cls.__name__.endswith("PreTrainedModel")), None)


def layers_of(holder: Module) -> Iterator[Module]:
    """The blocks of a model's own stack: what its outermost lists with attention hold."""
    for child in holder.children():
        if isinstance(child, ModuleList) and any(map(_finding.is_layer, child.modules())):
            for block in map(_unwrapped, child):
                is_group = all(isinstance(x, ModuleList) for x in block.children())  # as ALBERT's
                yield from layers_of(block) if is_group and [*block.children()] else [block]
        elif not isinstance(child, PreTrainedModel):
            yield from layers_of(child)


def _unwrapped(block: Module) -> Module:
    """From the modules that FSDP, checkpointing and the compiler put round it."""
    wrappers = "torch.distributed.", "torch._dynamo."
    while type(block).__module__.startswith(wrappers) and len([*block.children()]) == 1:
        (block,) = block.children()
    return block


def _models(root: Module) -> list[PreTrainedModel]:
    return [module for module in root.modules() if isinstance(module, PreTrainedModel)]
