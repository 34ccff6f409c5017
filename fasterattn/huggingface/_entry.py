"""The way into one converted model: its own `forward`, which tells the layers what was asked.

Many architectures drop keywords on the way down. A pre-hook would not do, as peft calls `forward`.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin, PreTrainedModel

from fasterattn.huggingface import _architectures, _batches, _places, _stored
from fasterattn.huggingface._calls import NAME, Call, running

_Arguments = tuple[Any, ...]
_Keywords = dict[str, Any]


class Entry:
    """Stands for a bound method of one model, and runs it within one of the functions below.

    Unlike a bound method it survives pickling, and lets `del` free the model.
    """

    def __init__(self, model: PreTrainedModel, name: str) -> None:
        self.__name__, self.inner = name, vars(model).get(name)  # what other code had set there
        self.family: _places.Family | None = None  # if the model is its root
        self._refer_to(model)
        parameters = self.__signature__.parameters.values()
        self.names = tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)
        self.is_transformers = _architectures.is_transformers(type(model))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"reference": self.__self__, "kept": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._refer_to(state["reference"])
        if self.family is not None:
            self.family.root = self.reference

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return _WITHIN[self.__name__](self, self.__self__, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        """Tools read a method's other attributes too, but must not unwrap this one."""
        if name == "__wrapped__" or not name.startswith("__") or "reference" not in vars(self):
            raise AttributeError(name)
        return getattr(getattr(type(self.__self__), self.__name__), name)

    @property
    def __self__(self) -> PreTrainedModel:
        model = self.reference()
        if model is None:
            raise ReferenceError(
                "this forward's model is gone: keep the model, not only its forward"
            )
        return model

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.method(self.__self__))

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps this, and binds it again."""

        def unbound(model: PreTrainedModel, /, *arguments: Any, **keywords: Any) -> Any:
            return _WITHIN[self.__name__](self, model, arguments, keywords)

        functools.update_wrapper(unbound, getattr(type(self.__self__), self.__name__))
        vars(unbound)["__signature__"] = inspect.signature(vars(unbound).pop("__wrapped__"))
        return unbound

    def method(self, model: PreTrainedModel) -> Any:
        return self.inner or functools.partial(getattr(type(model), self.__name__), model)

    def _refer_to(self, model: PreTrainedModel) -> None:
        self.reference = weakref.ref(model)
        # Users call these on a model that nothing else holds. Few models have them.
        self.kept = model if self.__name__ in ("generate", "save_pretrained") else None


def attach(model: PreTrainedModel) -> Entry:
    """Returns the entry of `forward`."""
    generate = getattr(type(model), "generate", GenerationMixin.generate)
    is_needed = {
        "generate": generate is not GenerationMixin.generate,
        "save_pretrained": _stored.has_parts(model.config),
    }
    for name in _WITHIN:
        if is_needed.get(name, True) and not isinstance(vars(model).get(name), Entry):
            vars(model)[name] = Entry(model, name)
    return vars(model)["forward"]


def detach(model: PreTrainedModel) -> None:
    """An entry that a later wrapper holds out of reach only calls through from now on."""
    for name, entry in list(vars(model).items()):
        if isinstance(entry, Entry) and name == entry.__name__ and entry.inner is None:
            del vars(model)[name]
        elif isinstance(entry, Entry):
            vars(model)[name] = entry.inner or getattr(type(model), entry.__name__).__get__(model)


def _forward(entry: Entry, model: Any, arguments: _Arguments, keywords: _Keywords) -> Any:
    outer, forward = running.call, entry.method(model)
    config = model.config.__dict__  # a config's own attribute lookup is slow
    if config.get("_attn_implementation_internal") != NAME and not _is_ours_again(model, outer):
        return forward(*arguments, **keywords)

    names = entry.names[: len(arguments)] or ("input_ids",)[: len(arguments)]  # if it takes *args
    given = dict(zip(names, arguments, strict=False)) | keywords
    wants_weights = given.get("output_attentions")
    if wants_weights is None:  # a model within another inherits what it is not told
        wants_weights = config.get("_output_attentions") or (outer and outer.wants_weights)
    offsets, changes = _batches.prepare(model, entry.names, given, outer)
    if changes:
        arguments = (*[changes.get(name, given[name]) for name in names], *arguments[len(names) :])
        keywords = keywords | {name: x for name, x in changes.items() if name not in names}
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
    )
    try:
        output = forward(*arguments, **keywords)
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


def _generate(entry: Entry, model: Any, arguments: _Arguments, keywords: _Keywords) -> Any:
    """Whisper's switches to eager attention for its weights, which ours gives too."""
    before = running.generating
    running.generating = model.config if model.config._attn_implementation == NAME else None
    try:
        return entry.method(model)(*arguments, **keywords)
    finally:
        running.generating = before


def _save(entry: Entry, model: Any, arguments: _Arguments, keywords: _Keywords) -> Any:
    """Layers may have been removed or moved since their paths were written."""
    _stored.write(model)
    return entry.method(model)(*arguments, **keywords)


def _replicate(entry: Entry, model: Any, arguments: _Arguments, keywords: _Keywords) -> Any:
    """DataParallel copies a module's attributes, which would lead back to the original."""
    replica = entry.method(model)(*arguments, **keywords)
    detach(replica)
    attach(replica)
    return replica


_WITHIN = {
    "forward": _forward,
    "generate": _generate,
    "save_pretrained": _save,
    "_replicate_for_data_parallel": _replicate,
}
