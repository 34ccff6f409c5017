"""Makes Triton's interpreter (3.6 to 3.9) fit to test with. Importing this module applies it.

As shipped, it computes garbage in bfloat16, ignores TF32, rounds a product's elements by their
place, lets any address be read or written, and spends most of its time on bookkeeping. These
patches use Triton's private names.
"""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import (
    GridExecutor,
    InterpretedFunction,
    InterpreterBuilder,
    TensorHandle,
)

_extents = []  # (first byte, end) of each tensor that the running kernel was given
_patched_modules = set()  # those whose view of `tl` is the interpreter's, during this launch


def _wraps(owner, name):
    """Replaces `owner.name` by the decorated function, which gets the original first."""
    original = getattr(owner, name)

    def install(replacement):
        setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

    return install


# bfloat16 is held as uint16. Compute in float32, and round to nearest even.


def _is_bfloat16(handle):
    return handle.dtype.scalar == tl.bfloat16


def _widen(handle):
    if not _is_bfloat16(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(values):
    rounded = torch.from_numpy(np.array(values, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


InterpreterBuilder.get_bf16 = lambda builder, value: _narrow([value])


@_wraps(InterpreterBuilder, "cast_impl")
def _cast(cast, builder, source, dtype):
    if dtype.scalar == tl.bfloat16:
        return _narrow(_widen(source).data)
    return cast(builder, _widen(source), dtype)


@_wraps(InterpreterBuilder, "binary_op")
def _binary(binary, builder, left, right, operation):
    if not _is_bfloat16(left):
        return binary(builder, left, right, operation)
    result = operation(_widen(left).data, _widen(right).data)
    return TensorHandle(result, tl.int1) if result.dtype == bool else _narrow(result)


# The kernels count on a matrix unit to sum every element of a product in the same order, so that
# equal keys tie. Some of the BLAS kernels under numpy's matmul do not.


def _product(left, right):
    """In steps of 8 terms, as a matrix unit takes them. One long chain would round more."""
    left, right = (np.ascontiguousarray(x, np.float32) for x in (left, right))
    steps = left.reshape(len(left), -1, 8), right.reshape(-1, 8, right.shape[1])
    return np.einsum("isk,skj->sij", *steps, order="C").sum(0)


def _tf32(values, rounding=0):
    bits = (np.ascontiguousarray(values).view(np.uint32) + rounding) & 0xFFFFE000
    return np.where(np.isnan(values), values, bits.view(np.float32))


def _three_tf32_products(left, right):
    """As Triton compiles `tf32x3`: each operand is a rounded part plus a rest."""
    big_left, big_right = _tf32(left, 0x1000), _tf32(right, 0x1000)
    rest_left, rest_right = _tf32(left - big_left), _tf32(right - big_right)
    rests = _product(np.hstack([rest_left, big_left]), np.vstack([big_right, rest_right]))
    return _product(big_left, big_right) + np.where(np.isnan(rests), 0, rests)


def _dot(builder, left, right, accumulator, precision, *_):
    operands = _widen(left).data, _widen(right).data
    if left.dtype.scalar != tl.float32 or precision.name == "IEEE":
        product = _product(*operands)
    elif precision.name == "TF32":
        product = _product(*map(_tf32, operands))
    else:
        product = _three_tf32_products(*operands)
    return TensorHandle(product + accumulator.data, accumulator.dtype.scalar)


InterpreterBuilder.create_dot = _dot


# Every access that is not masked off must stay inside one of the kernel's arguments.


def _note_extents(argument):
    if isinstance(argument, tuple):
        for item in argument:
            _note_extents(item)
    elif isinstance(argument, torch.Tensor) and argument.numel():
        pairs = zip(argument.shape, argument.stride(), strict=True)
        elements = 1 + sum((size - 1) * stride for size, stride in pairs)
        start = argument.data_ptr()
        _extents.append((start, start + elements * argument.element_size()))


@_wraps(GridExecutor, "_init_args_hst")
def _start_launch(copy_to_host, executor, args, kwargs):
    args, kwargs = copy_to_host(executor, args, kwargs)
    _extents.clear()
    _patched_modules.clear()
    _note_extents((*args, *kwargs.values()))
    return args, kwargs


def _check_bounds(pointers, mask):
    used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if used.size:
        lowest, highest = int(used.min()), int(used.max())
        if not any(start <= lowest and highest < end for start, end in _extents):
            raise IndexError("a kernel reached outside its tensors")


@_wraps(InterpreterBuilder, "create_masked_load")
def _load(load, builder, pointers, mask, *rest):
    _check_bounds(pointers, mask)
    return load(builder, pointers, mask, *rest)


@_wraps(InterpreterBuilder, "create_masked_store")
def _store(store, builder, pointers, values, mask, *rest):
    _check_bounds(pointers, mask)
    return store(builder, pointers, values, mask, *rest)


@_wraps(InterpreterBuilder, "create_atomic_rmw")
def _update(update, builder, operation, pointers, values, mask, *rest):
    _check_bounds(pointers, mask)
    return update(builder, operation, pointers, values, mask, *rest)


@_wraps(interpreter, "_patch_lang_tensor")
def _allow_loop_bounds(patch, tensor, scope):
    """Triton 3.6 calls int() on an array of one element, which numpy 2.4 refuses."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda value: int(value.handle.data.item()))


# Speed. The language is patched again on every call of a device function, every integer
# operation is repeated in 64 bits for an overflow check that is then not made, and every result's
# type and shape are built anew.


def _remembering(numpy_dtype_of):
    """The original builds a table of all dtypes on each call."""
    known = {}

    def lookup(dtype):
        name = dtype.scalar.name
        return known[name] if name in known else known.setdefault(name, numpy_dtype_of(dtype))

    return lookup


@_wraps(InterpretedFunction, "__call__")
def _call(call, function, *args, **kwargs):
    if function.fn.__module__ in _patched_modules:
        return function.rewrite()(*args, **kwargs)
    _patched_modules.add(function.fn.__module__)
    return call(function, *args, **kwargs)


_block_types, _tensor_fields = {}, {}
_new_block_type, _new_tensor = tl.block_type.__init__, tl.tensor.__init__


def _block_type(self, element_ty, shape):
    key = element_ty.name, *shape
    if key not in _block_types:
        _new_block_type(self, element_ty, shape)
        _block_types[key] = dict(vars(self))
    self.__dict__.update(_block_types[key])


def _tensor(self, handle, type):
    if type.name not in _tensor_fields:
        _new_tensor(self, None, type)
        _tensor_fields[type.name] = dict(vars(self))
    self.__dict__.update(_tensor_fields[type.name], handle=handle)


tl.block_type.__init__, tl.tensor.__init__ = _block_type, _tensor
interpreter._get_np_dtype = _remembering(interpreter._get_np_dtype)
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
