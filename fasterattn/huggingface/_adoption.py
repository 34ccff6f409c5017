"""Makes a model ours and gives it back. Only the instance changes, and its copy of its config."""

import copy
import functools
import gc
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from torch.nn import Module
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

from fasterattn._core.settings import EXACT, Settings
from fasterattn.huggingface import _architectures, _entry, _finding, _places
from fasterattn.huggingface._calls import NAME
from fasterattn.huggingface._forward import attention_forward
from fasterattn.huggingface._masks import make_mask
from fasterattn.huggingface._places import PLACE, Family, Place, holder_of, place_of

Earlier = list[tuple[PreTrainedConfig, str | None]]  # see `Family`


def register() -> None:
    """Makes `attn_implementation="fasterattn"` work. Calling it again does no harm."""
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)  # without it, padding is silently lost
    _hear_of_choices()


def switch(part: Module, settings: Settings) -> None:
    """`part` is a whole model, or else within one that is ours."""
    register()
    root = holder_of(part) or part
    if isinstance(root, PreTrainedModel):
        earlier = own_configs(root)
        if part is root:
            _name_ours(root)
        adopt(root, earlier)
    store(part, settings)


def store(part: Module, settings: Settings) -> None:
    """In the config of each model that holds the part, and of each that it holds."""
    homes, is_whole = vars(part)[PLACE].homes, holder_of(part) is part
    for config, path in homes:
        _places.store(config, "" if is_whole else path, settings)
    for model in part.modules():
        if isinstance(model, PreTrainedModel) and all(model.config is not x for x, _ in homes):
            _places.store(model.config, "", settings)


def switch_back(model: PreTrainedModel) -> None:
    """One that was loaded by name stays ours. A config that has left us since stays as it is."""
    if not any(place_of(module) for module in model.modules()):
        return
    earlier = own_configs(model)
    for config, name in earlier:
        _places.store(config, "", EXACT)
        if config._attn_implementation == NAME:
            config._attn_implementation_internal = name
    for module in model.modules():
        vars(module).pop(PLACE, None)
        if isinstance(module, PreTrainedModel):
            _entry.detach(module)
    if model.config._attn_implementation == NAME:
        adopt(model, earlier)


def models_to_revert(root: Module) -> list[PreTrainedModel]:
    """The outermost models in `root`. Raises if it holds only a part of one that is ours."""
    parts = _finding.outermost(root)
    for part in parts:
        if holder_of(part) not in (None, part):
            gc.collect()  # a model refers to itself through its entry, and may only await this
        if holder_of(part) not in (None, part):
            raise ValueError(
                f"{type(part).__name__} is part of a converted Hugging Face model, whose parts "
                "share one attention implementation: revert the whole model, or convert this "
                "part with top_k=None to make it dense"
            )
    return [part for part in parts if isinstance(part, PreTrainedModel)]


def own_configs(model: PreTrainedModel, known: Earlier | None = None) -> Earlier:
    """Copies the configs, which other models may share. `adopt` must follow."""
    earlier, copies = _earlier(model, known), dict[int, Any]()
    earlier = [(copy.deepcopy(config, copies), name) for config, name in earlier]
    for attributes in map(vars, model.modules()):
        for key, value in attributes.items():
            if isinstance(value, PreTrainedConfig):
                attributes[key] = copies[id(value)]
    return earlier


def adopt(model: PreTrainedModel, earlier: Earlier) -> None:
    """Gives each module its place, and each model its entry."""
    family, names = Family(earlier), {id(config): name for config, name in earlier}
    family.root = weakref.ref(model)

    def visit(module: Module, homes: tuple[tuple[Any, str], ...], follows_flags: bool) -> None:
        if isinstance(module, PreTrainedModel):
            _entry.attach(module).family = family if module is model else None
            follows_flags = _follows_flags(module, names[id(module.config)])
            if all(module.config is not config for config, _ in homes):
                # With the prefix either way, so that the model may be loaded with another head.
                path = module.base_model_prefix if module.base_model is module else ""
                homes = (*homes, (module.config, path))
        vars(module)[PLACE] = Place(family, homes, follows_flags)
        for name, child in module.named_children():
            within = tuple((config, _places.child_path(path, name)) for config, path in homes)
            visit(child, within, follows_flags)

    visit(model, (), False)


def _follows_flags(model: PreTrainedModel, earlier: str | None) -> bool:
    """As the implementation whose masks it gets, or else as the one that it would run on."""
    _architectures.heed(model)
    if _architectures.has(type(model.config), _architectures.FUSED_MASKS):
        return True
    return model._supports_sdpa if earlier in (NAME, None) else earlier != "eager"


def _earlier(model: PreTrainedModel, known: Earlier | None = None) -> Earlier:
    """A config that is ours already keeps the name that it had before."""
    families = {place.family for module in model.modules() if (place := place_of(module))}
    known = known or [pair for family in families for pair in family.earlier]
    names = {id(config): name for config, name in known}
    now = [(config, config._attn_implementation) for config in configs_in(model)]
    return [(x, names.get(id(x), name) if name == NAME else name) for x, name in now]


def configs_in(part: Module) -> list[PreTrainedConfig]:
    def within(holder: object) -> Iterator[PreTrainedConfig]:
        for value in vars(holder).values():
            if isinstance(value, PreTrainedConfig):
                yield value
                yield from within(value)

    return [*{id(x): x for module in part.modules() for x in within(module)}.values()]


def _name_ours(model: PreTrainedModel) -> None:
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
        if requested_attention is not None:
            _on_choice(model, name, is_init_check)
        return name

    PreTrainedModel.get_correct_attn_implementation = choose_and_tell  # type: ignore[method-assign,assignment]


def _on_choice(model: PreTrainedModel, name: str, is_being_built: bool) -> None:
    if name == NAME and is_being_built:
        _places.check(model.config)
        _entry.attach(model)
        vars(model)["post_init"] = functools.partial(_finish_building, model)
    elif name == NAME and place_of(model) is None:
        _places.check(model.config)
        adopt(model, _earlier(model))
    elif place_of(model) is not None:
        if name != NAME and holder_of(model) is model:
            adopt(model, own_configs(model))
        vars(model)[PLACE].family.left_for = None if name == NAME else name


def _finish_building(model: PreTrainedModel) -> None:
    del vars(model)["post_init"]
    model.post_init()
    adopt(model, _earlier(model))
    if _finding.has_own_attention(model):
        warnings.warn(
            f"{model.config.model_type} models do not call transformers' attention interface, so "
            "this one runs its own attention, not fasterattn's",
            stacklevel=1,
        )
