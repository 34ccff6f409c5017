"""Every private name of torch that fasterattn uses. A torch that lacks one is refused at import."""

import contextlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

_Function = TypeVar("_Function", bound=Callable[..., object])


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        raise ImportError(
            f"fasterattn needs {name.replace(':', '.')}, which torch {torch.__version__} lacks; "
            "upgrade fasterattn, or install a release of torch that its documentation lists"
        ) from None


_has_dispatch_mode = _find("torch._C:_len_torch_dispatch_stack")
dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
_has_function_mode = _find("torch._C:_is_torch_function_mode_enabled")
_is_tracing = _find("torch._C:_is_tracing")
is_transforming = _find("torch._C:_are_functorch_transforms_active")  # by torch.func
_find("torch.autograd.forward_ad:_current_level")
_is_forward_mode_enabled = _find("torch._C:_is_fwd_grad_enabled")
_set_forward_mode_enabled = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")
_skip_autograd = _find("torch._C:_AutoDispatchBelowAutograd")
_after_autograd = _find("torch._C:_after_autograd_keyset")
allow_single_level = _find("torch._functorch.utils:enable_single_level_autograd_function")
# A function that records at its own level of torch.func only, as torch's own operators do.
SingleLevelFunction: Any = _find("torch.autograd.function:_SingleLevelFunction")
may_autocast = _find("torch._C:_is_any_autocast_enabled")
is_profiling = _find("torch._C._autograd:_profiler_enabled")
# Raises unless a tensor of one bool holds, when a graph or a GPU gets there.
assert_on_device = _find("torch:_assert_async")
promise = _find("torch:_check")  # the same for a symbolic bool

running_node = _find("torch._C:_current_autograd_node")  # None outside a backward pass
next_node_number = _find("torch._C._autograd:_get_sequence_nr")  # of this thread
_top_hooks = _find("torch._C._autograd:_top_saved_tensors_default_hooks")
_pop_hooks = _find("torch._C._autograd:_pop_saved_tensors_default_hooks")
_push_hooks = _find("torch._C._autograd:_push_saved_tensors_default_hooks")

function_modes = _find("torch.overrides:_get_current_function_mode_stack")  # innermost last
_pop_mode, _push_mode = _find("torch.overrides:_pop_mode"), _find("torch.overrides:_push_mode")
_DeviceContext = _find("torch.utils._device:DeviceContext")
without_function_modes = _find("torch._C:DisableTorchFunction")
set_grad_enabled = _find("torch._C:_set_grad_enabled")  # a function mode sees `no_grad` as this
register_container = _find("torch.utils._pytree:register_pytree_node")
AttributeKey = _find("torch.utils._pytree:GetAttrKey")
outside_compiler = _find("torch:_disable_dynamo")  # unlike the public one, loads it on first use
# A tensor with no memory of its own, which only `__torch_dispatch__` sees.
wrapper_tensor = _find("torch:Tensor._make_wrapper_subclass")
without_torch_function = _find("torch._C:_disabled_torch_function_impl")
map_tensors = _find("torch.utils._pytree:tree_map_only")
has_kernel = _find("torch._C:_dispatch_has_kernel_for_dispatch_key")

# The Transformer modules' fused path, which goes round SDPA.
FAST_PATH_OPERATORS = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")


def run_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_unobserved() -> bool:
    """Whether it is certain that nothing is tracing or transforming the running call."""
    return not (
        is_compiling()
        or _has_dispatch_mode()
        or _has_function_mode()
        or _is_tracing()
        or is_transforming()
        or forward_ad._current_level >= 0
    )


def may_depend_on_values() -> bool:
    """Whether shapes may follow a tensor's values: no graph is being made, and no batch mapped."""
    if is_compiling() or _is_tracing() or is_transforming():
        return False
    return not (_has_dispatch_mode() and any(mode.is_infra_mode() for mode in dispatch_modes()))


def may_be_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0 or is_transforming()


def forward_mode_enabled() -> contextlib.AbstractContextManager[object]:
    """`torch.enable_grad` for tangents."""
    return _set_forward_mode_enabled(True)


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


def may_be_false(condition: Any) -> bool:
    """`not condition`, and True if it rests on a tensor's values while a graph is traced."""
    if not (is_compiling() or isinstance(condition, torch.SymBool)):
        return not condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return not guard_or_false(condition)


def is_always(condition: Any) -> bool:
    """Whether it holds for all the sizes that a graph may take, with no new guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def example_of(size: Any) -> int:
    """A symbolic int's value in the call that is being traced; 0 if it rests on a tensor's."""
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def number_of(node: Any) -> int:
    """The `next_node_number` at the time when the node was made."""
    return node._sequence_nr()


def is_in_function_forward() -> bool:
    """Whether an autograd function's `forward` is running, which turns forward mode off."""
    return not (_is_forward_mode_enabled() or torch.is_inference_mode_enabled())


def functions_in_forward() -> list[Any]:
    """The nodes of the autograd functions whose `forward` is running.

    Each is the `ctx` of a frame that `Function.apply` has called, perhaps through a decorator.
    """
    if not is_in_function_forward():
        return []
    nodes, called, frame = [], [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is not vars(torch.autograd.function):
            called.append(frame)
            continue
        held = (x for each in reversed(called) for x in each.f_locals.values())
        nodes.append(next((x for x in held if isinstance(x, BackwardCFunction)), None))
        called = []
    return [node for node in nodes if node is not None]


def saving_hooks() -> list[tuple[Any, Any]]:
    """Each pair of `saved_tensors_hooks` in force, innermost last."""
    hooks: list[tuple[Any, Any]] = []
    while pair := _top_hooks(True):
        hooks.insert(0, pair)
        _pop_hooks()
    for pair in hooks:
        _push_hooks(*pair)
    return hooks


def replace_saving_hooks(hooks: Sequence[tuple[Any, Any]]) -> None:
    """With as many as there are, so that each `with` still removes its own."""
    for _ in hooks:
        _pop_hooks()
    for pair in hooks:
        _push_hooks(*pair)


def replace_function_modes(kind: type, modes: Sequence[TorchFunctionMode]) -> None:
    """Those of this kind. They go under the others, whose `with` each removes the top mode, but
    over that of `set_default_device`, which must be the lowest."""
    others = [x for x in [_pop_mode() for _ in function_modes()][::-1] if not isinstance(x, kind)]
    lowest = sum(isinstance(x, _DeviceContext) and hasattr(x, "old_device") for x in others[:1])
    for mode in (*others[:lowest], *modes, *others[lowest:]):
        _push_mode(mode)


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


def remove_hooks(module: torch.nn.Module, *removed: Callable[..., Any]) -> None:
    """For forward hooks and pre-hooks whose handles are lost, as in a pickled module."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for number in [number for number, each in hooks.items() if each in removed]:
            del hooks[number]


def pre_hooks(module: torch.nn.Module) -> Iterable[Callable[..., Any]]:
    return module._forward_pre_hooks.values()


def forget_dispatch(op: Any) -> None:
    """The compiler's dispatcher remembers which kernel it found, and would miss a new one."""
    getattr(op, "_dispatch_cache", {}).clear()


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


def jagged_like(nested: Any, values: Tensor) -> Tensor:
    """`values`, cut as `nested` is in axis 1. The public function refuses to be traced."""
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

    shortest, longest = known_lengths(nested)
    return nested_view_from_values_offsets_lengths(
        values, nested.offsets(), nested.lengths(), min_seqlen=shortest, max_seqlen=longest
    )
