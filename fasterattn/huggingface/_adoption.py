"""Makes a model ours and gives it back. Only the instance changes, and its copy of its config."""

import functools
import gc
import importlib
import warnings
import weakref
from typing import Any

from torch.nn import Module
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

from fasterattn._adapters import stand_in
from fasterattn._core.settings import EXACT, Settings
from fasterattn.huggingface import (
    _architectures,
    _entry,
    _finding,
    _ownership,
    _stored,
    _unpadded_models,
)
from fasterattn.huggingface._architectures import FUSED_MASKS, TWO_RESULTS, has
from fasterattn.huggingface._calls import NAME
from fasterattn.huggingface._forward import attention_forward
from fasterattn.huggingface._masks import make_mask
from fasterattn.huggingface._places import PLACE, Family, Place, holder_of, place_of, settings_of


def register() -> None:
    """Makes `attn_implementation="fasterattn"` work. Calling it again does no harm."""
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)  # without it, padding is silently lost
    _hear_of_choices()


def switch(part: Module, settings: Settings, unpad: bool) -> None:
    """`part` is a model, or else within one that was ours. Unpadding is the whole model's."""
    register()
    root = root_of(part)
    if root is None:
        for module in part.modules():
            vars(module)[PLACE] = vars(part)[PLACE]._replace(settings=settings._asdict())
        return
    earlier = _ownership.own(root)
    adopt(root, earlier)
    if isinstance(part, PreTrainedModel):
        _name_ours(part)
    adopt(root, earlier, dict.fromkeys(part.modules(), settings))
    if unpad:
        _unpadded_models.turn_on(root)
    elif part is root:
        _unpadded_models.turn_off(root)
    _record(root)


def root_of(part: Module) -> PreTrainedModel | None:
    """The outermost model that holds it, or is it; None if that is gone."""
    root = holder_of(part) or part
    if not isinstance(root, PreTrainedModel):
        return None
    return root if place_of(root) else _ownership.outermost_model(root)


def refusal_to_unpad(part: Module) -> str | None:
    root = root_of(part)
    return _unpadded_models.refusal(root) if root else "the model that it belonged to is gone"


def switch_back(model: PreTrainedModel) -> None:
    """One that was loaded by name stays ours. A config that has left us since stays as it is."""
    if not any(place_of(module) for module in model.modules()):
        return
    earlier = _ownership.own(model)
    for config, name in earlier:
        _stored.erase(config)
        if config._attn_implementation == NAME:
            config._attn_implementation_internal = name
    _unpadded_models.turn_off(model)
    for module in model.modules():
        vars(module).pop(PLACE, None)
        if isinstance(module, PreTrainedModel):
            stand_in.detach(module)
        elif _architectures.is_mpnet(module):
            _mpnet().hand_back(module)
    if any(config._attn_implementation == NAME for config, _ in earlier):
        adopt(model, earlier)


def models_to_revert(root: Module) -> list[PreTrainedModel]:
    """The outermost models in `root`. Raises if it holds only a part of one that is ours."""
    parts = _finding.outermost(root)
    for part in parts:
        if holder_of(part) not in (None, part):
            gc.collect()  # that model may only await this
        if holder_of(part) not in (None, part):
            raise ValueError(
                f"{type(part).__name__} is part of a converted Hugging Face model, whose parts "
                "share one attention implementation: revert the whole model, or convert this "
                "part with top_k=None to make it dense"
            )
    return [part for part in parts if isinstance(part, PreTrainedModel)]


def adopt(
    model: PreTrainedModel, earlier: _ownership.Earlier, new: dict[Module, Settings] | None = None
) -> None:
    """Gives each module its place, and each model its entry.

    A module's settings are its `new` ones, or else those that it has, or else its parent's.
    """
    family, names = Family(earlier), {id(config): name for config, name in earlier}
    family.root = weakref.ref(model)
    if (name := model.config._attn_implementation) != NAME:
        family.left_for = name
    pending: list[tuple[Module, Settings, bool]] = [(model, EXACT, False)]
    while pending:
        module, settings, follows_flags = pending.pop()
        settings = (new or {}).get(module) or settings_of(module, settings)
        if isinstance(module, PreTrainedModel):
            _entry.attach(module).family = family if module is model else None
            follows_flags = _follows_flags(module, names[id(module.config)])
        elif _architectures.is_mpnet(module):
            _mpnet().adopt(module)
        vars(module)[PLACE] = Place(family, settings._asdict(), follows_flags)
        pending += [(child, settings, follows_flags) for child in module.children()]


def adopt_as_it_is(model: PreTrainedModel, known: _ownership.Earlier) -> None:
    """For one whose modules have their settings, and whose config does not."""
    for config in _ownership.within(model):
        _ownership.note_use(config)
    adopt(model, _ownership.own(model, known))
    _record(model)


def _mpnet() -> Any:
    """It imports that model's source, which other models should not wait for."""
    return importlib.import_module("fasterattn.huggingface._mpnet")


def _record(root: PreTrainedModel) -> None:
    _stored.write(root)
    for model in root.modules():
        if isinstance(model, PreTrainedModel):
            _entry.attach(model)  # which goes by what was written


def _follows_flags(model: PreTrainedModel, earlier: str | None) -> bool:
    """As the implementation whose masks it gets, or else as the one that it would run on."""
    _architectures.heed(model)
    if has(type(model.config), FUSED_MASKS) and not has(type(model.config), TWO_RESULTS):
        return True
    return model._supports_sdpa if earlier in (NAME, None) else earlier != "eager"


def _name_ours(model: PreTrainedModel) -> None:
    if not _architectures.is_mpnet(model):  # transformers would say that it cannot
        model.set_attn_implementation(NAME)
    for module in model.modules():
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig) and _architectures.may_call_interface(module):
            # transformers misses copies of a config, and classes whose source it cannot find.
            # A layer that it missed would misread the masks made for the rest.
            config._attn_implementation_internal = NAME


@functools.cache
def _hear_of_choices() -> None:
    """transformers tells of a model that is loaded with our name in no other way."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_and_tell(model: Any, requested_attention: Any, is_init_check: bool = False) -> str:
        name = choose(model, requested_attention, is_init_check)
        if is_init_check:
            _on_building(model, name)
        elif requested_attention is not None:
            _on_switching(model, name)
        return name

    PreTrainedModel.get_correct_attn_implementation = choose_and_tell  # type: ignore[method-assign,assignment]


def _on_building(model: PreTrainedModel, name: str) -> None:
    _ownership.note_use(model.config)
    if name == NAME:
        _stored.read(model)  # to refuse a bad entry before anything is loaded
        _entry.attach(model)
        vars(model)["post_init"] = functools.partial(_finish_building, model)


def _on_switching(model: PreTrainedModel, name: str) -> None:
    if place_of(model) is None and name == NAME:
        _ownership.note_use(model.config)
        _adopt_as_stored(model)
    elif name != NAME and holder_of(model) is model:
        adopt(model, _ownership.own(model))
    if place := place_of(model):
        place.family.left_for = None if name == NAME else name


def _finish_building(model: PreTrainedModel) -> None:
    del vars(model)["post_init"]
    model.post_init()
    _adopt_as_stored(model)
    if _finding.has_own_attention(model):
        warnings.warn(
            f"{model.config.model_type} models do not call transformers' attention interface, so "
            "this one runs its own attention, not fasterattn's",
            stacklevel=1,
        )


def _adopt_as_stored(model: PreTrainedModel) -> None:
    """A model within it may have come with settings of its own, unless this one has some."""
    earlier, stored = _ownership.names_before(model), _stored.read(model)
    if _stored.has_settings(model.config):
        for module in model.modules():
            vars(module).pop(PLACE, None)
    adopt(model, earlier, stored)
    if _stored.unpads(model.config):
        _unpadded_models.turn_on(model)
