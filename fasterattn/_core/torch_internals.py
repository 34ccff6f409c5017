"""Every private name of torch that fasterattn uses, and the public way round each.

Any release of torch may drop one. Calls then take a slower route to the same results.
"""

import contextlib
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_Function = TypeVar("_Function", bound=Callable[..., object])
MISSING: list[str] = []  # the names below that this torch lacks


def _find(name: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        MISSING.append(name)
        return otherwise


_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack")
_has_function_mode = _find("torch._C:_is_torch_function_mode_enabled")
_is_tracing = _find("torch._C:_is_tracing")
_is_transforming = _find("torch._C:_are_functorch_transforms_active")
_find("torch.autograd.forward_ad:_current_level")
_is_forward_mode_enabled = _find("torch._C:_is_fwd_grad_enabled")
_set_forward_mode_enabled = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")
_skip_autograd = _find("torch._C:_AutoDispatchBelowAutograd")
_after_autograd = _find("torch._C:_after_autograd_keyset")
allow_single_level = _find("torch._functorch.utils:enable_single_level_autograd_function")
# A function that records at its own level of torch.func only, as torch's own operators do.
SingleLevelFunction: Any = _find(
    "torch.autograd.function:_SingleLevelFunction", torch.autograd.Function
)
# Without all of the above, every call goes through the operators and their public derivatives.
HAS_DISPATCH_INTERNALS = not MISSING

may_autocast = _find("torch._C:_is_any_autocast_enabled", lambda: True)
_assert_async = _find("torch:_assert_async")

# Ways round the SDPA operator, which `activate` must close for top-k: the Python functions that
# take a call of SDPA first, and the operators of the Transformer modules' fast path.
SDPA_HANDLERS = (
    "torch.nested._internal.ops.jagged_scaled_dot_product_attention",
    "torch.nn.attention.bias.CausalBias._dispatch",
)
FAST_PATH_OPERATORS = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")


def run_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_unobserved() -> bool:
    """Whether it is certain that nothing is tracing or transforming the running call."""
    return HAS_DISPATCH_INTERNALS and not (
        is_compiling()
        or _dispatch_modes()
        or _has_function_mode()
        or _is_tracing()
        or _is_transforming()
        or forward_ad._current_level >= 0
    )


def is_transforming() -> bool:
    """Whether a transform of torch.func is running; False if that is unknown."""
    return HAS_DISPATCH_INTERNALS and _is_transforming()


def may_be_in_forward_mode() -> bool:
    return not HAS_DISPATCH_INTERNALS or forward_ad._current_level >= 0 or _is_transforming()


def forward_mode_enabled() -> contextlib.AbstractContextManager[object]:
    """`torch.enable_grad` for tangents."""
    return _set_forward_mode_enabled(True) if HAS_DISPATCH_INTERNALS else contextlib.nullcontext()


def below_autograd(op: Any, keys: Any) -> Callable[..., Any]:
    """For an Autograd kernel: the rest of the call of `op`, to be run later in the present modes.

    A Function's forward turns both modes off, but torch.func's levels below still need them.
    """
    grad_mode, forward_mode = torch.is_grad_enabled(), _is_forward_mode_enabled()

    def run(*inputs: Any) -> Any:
        with (
            torch.set_grad_enabled(grad_mode),
            _set_forward_mode_enabled(forward_mode),
            _skip_autograd(),
        ):
            return op.redispatch(keys & _after_autograd, *inputs)

    return run


@run_while_tracing
def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raises unless `condition` holds, when a graph or a GPU gets there."""
    if _assert_async is not None:
        _assert_async(condition, message)
    elif not condition:
        raise RuntimeError(message)


def changes_of(tensor: Tensor) -> int | None:
    """How often it was changed in place; None if that is unknown."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def is_filled_after_unpickling(tensor: Tensor) -> bool:
    """Whether it comes from `torch.save`'s older format, whose data follow the whole pickle."""
    return getattr(tensor.untyped_storage(), "_torch_load_uninitialized", False)


def known_lengths(nested: Tensor) -> tuple[int | None, int | None]:
    """A jagged tensor's shortest and longest, if it has them at hand."""
    return getattr(nested, "_maybe_min_seqlen", None), getattr(nested, "_maybe_max_seqlen", None)


def is_ragged(nested: Tensor, axis: int) -> bool:
    known = getattr(nested, "_ragged_idx", None)
    return isinstance(nested.shape[axis], torch.SymInt) if known is None else known == axis


def remove_pre_hook(module: torch.nn.Module, hook: Callable[..., Any]) -> None:
    """For a hook whose handle is lost, as in a pickled module. It stays if it cannot be found."""
    hooks = getattr(module, "_forward_pre_hooks", {})
    for number in [number for number, each in hooks.items() if each is hook]:
        del hooks[number]


def has_pre_hook(module: torch.nn.Module, hook: Callable[..., Any]) -> bool:
    """False if that is unknown."""
    return hook in getattr(module, "_forward_pre_hooks", {}).values()


@contextlib.contextmanager
def overriding(op: Any, kernel: Callable[..., Any], keys: tuple[str, ...]) -> Iterator[None]:
    """Has one of torch's own operators run `kernel` for these dispatch keys."""
    # The compiler's dispatcher remembers which kernel it found, and would miss the change.
    forget_dispatch = getattr(op, "_dispatch_cache", {}).clear
    library = torch.library.Library("aten", "IMPL")
    try:
        for key in keys:
            library.impl(op, kernel, key)
        forget_dispatch()
        yield
    finally:
        getattr(library, "_destroy", lambda: None)()
        del library  # which has the same effect, unless something else holds it
        forget_dispatch()


@contextlib.contextmanager
def in_all_threads(config: Any, name: str, value: object) -> Iterator[None]:
    """Sets one of the compiler's settings, to which an assignment holds in one thread only."""
    entry = config._config[name]
    before, forced_before = getattr(config, name), entry.env_value_force
    entry.env_value_force = value
    try:
        yield
    finally:
        entry.env_value_force = forced_before
        setattr(config, name, before)  # `config.patch` may have written the forced value back


def without_pattern_matching() -> contextlib.AbstractContextManager[None]:
    return in_all_threads(pkgutil.resolve_name("torch._inductor.config"), "pattern_matcher", False)


def jagged_like(nested: Any, values: Tensor) -> Tensor:
    """`values`, cut as `nested` is in axis 1. The public function refuses to be traced."""
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

    shortest, longest = known_lengths(nested)
    return nested_view_from_values_offsets_lengths(
        values, nested.offsets(), nested.lengths(), min_seqlen=shortest, max_seqlen=longest
    )
