"""The way into one converted model: its own `forward`, which tells the layers what was asked.

Many architectures drop keywords on the way down. A pre-hook would not do, as peft calls `forward`.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin, PreTrainedModel

from fasterattn.huggingface import _architectures, _batches, _places
from fasterattn.huggingface._calls import NAME, Call, running

_REPLICATE = "_replicate_for_data_parallel"


class Entry:
    """Stands for a bound method of one model. Unlike one, it survives pickling."""

    def __init__(self, model: PreTrainedModel, name: str) -> None:
        self.model, self.__name__ = model, name
        self.inner = vars(model).get(name)  # what other code had set on the instance
        self.family: _places.Family | None = None  # if the model is its root
        parameters = self.__signature__.parameters.values()
        self.names = tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)
        self.is_transformers = _architectures.is_transformers(type(model))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.family is not None:
            self.family.root = weakref.ref(self.model)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self.__name__ == "forward":
            return _forward(self, arguments, keywords)
        return (_generate if self.__name__ == "generate" else _replicate)(self, arguments, keywords)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.method())

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps this, and binds it again."""
        unbound = functools.wraps(getattr(type(self.model), self.__name__))(
            lambda _, *arguments, **keywords: self(*arguments, **keywords)
        )
        vars(unbound)["__signature__"] = inspect.signature(vars(unbound).pop("__wrapped__"))
        return unbound

    def method(self) -> Any:
        return self.inner or functools.partial(getattr(type(self.model), self.__name__), self.model)


def attach(model: PreTrainedModel) -> Entry:
    """Returns the entry of `forward`."""
    overrides_generate = getattr(type(model), "generate", None) not in (
        None,
        GenerationMixin.generate,
    )
    for name in ("forward", _REPLICATE, *["generate"] * overrides_generate):
        if not isinstance(vars(model).get(name), Entry):
            vars(model)[name] = Entry(model, name)
    return vars(model)["forward"]


def detach(model: PreTrainedModel) -> None:
    """An entry that a later wrapper holds out of reach only calls through from now on."""
    for name, entry in list(vars(model).items()):
        if isinstance(entry, Entry) and name == entry.__name__ and entry.inner is None:
            del vars(model)[name]
        elif isinstance(entry, Entry):
            vars(model)[name] = entry.inner or getattr(type(model), entry.__name__).__get__(model)


def _forward(entry: Entry, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    model, outer, forward = entry.model, running.call, entry.method()
    config = model.config.__dict__  # a config's own attribute lookup is slow
    if config.get("_attn_implementation_internal") != NAME and not _is_ours_again(model, outer):
        return forward(*arguments, **keywords)

    given = dict(zip(entry.names, arguments, strict=False)) | keywords
    wants_weights = given.get("output_attentions")
    if wants_weights is None:  # a model within another inherits what it is not told
        wants_weights = config.get("_output_attentions") or (outer and outer.wants_weights)
    offsets, changed = _batches.prepare(model, entry.names, given, outer)
    if changed is not None:
        arguments, keywords = (), changed
    # A model made of towers has layers of its own only for what is not text.
    is_text = offsets is not None and _batches.is_text_model(model)
    running.call = Call(
        bool(wants_weights),
        (*(outer.keywords if outer else ()), *given),
        offsets if is_text else None,
        offsets,
        entry.is_transformers,
        given.get("attention_mask"),
    )
    try:
        output = forward(*arguments, **keywords)
    finally:
        running.call = outer
    if offsets is None:
        return output
    return _batches.finish(model, given, offsets, output, outer)


def _is_ours_again(model: PreTrainedModel, outer: Call | None) -> bool:
    """For a config that names another implementation, perhaps by other code's assignment."""
    place, name = _places.place_of(model), model.config._attn_implementation
    if place is None or name == place.family.left_for:
        return False
    if running.is_generating and any(each is model.config for each, _ in place.homes[:1]):
        model.config._attn_implementation_internal = NAME
        return True
    if outer is None and _places.has_settings(model.config):
        raise ValueError(
            f'the config of {type(model).__name__} now names the implementation "{name}", so '
            "fasterattn's settings would be lost; call fasterattn.convert(model, top_k=...) again, "
            "or fasterattn.revert(model). To build another model, give it a copy of the config"
        )
    return False


def _generate(entry: Entry, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Whisper's switches to eager attention for its weights, which ours gives too."""
    was_generating = running.is_generating
    running.is_generating = entry.model.config._attn_implementation == NAME
    try:
        return entry.method()(*arguments, **keywords)
    finally:
        running.is_generating = was_generating


def _replicate(entry: Entry, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """DataParallel copies a module's attributes, which would lead back to the original."""
    replica = entry.method()(*arguments, **keywords)
    detach(replica)
    attach(replica)
    return replica
