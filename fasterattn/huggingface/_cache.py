"""A KV cache for transformers that appends in place, and may be narrower than the model."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from fasterattn._core import quantised
from fasterattn.huggingface._narrow import for_the_model

_STORED = {torch.int8: torch.uint8, torch.bfloat16: torch.bfloat16, torch.float16: torch.float16}
_LEAST_SPARE_ROWS = 16


class Cache(DynamicCache):
    """For `past_key_values=`. Unlike `DynamicCache`, it does not copy itself on each step.

    A converted model reads a narrow one as it is stored. Any other widens it first.

    Args:
        config: The model's.
        dtype: None for the model's, a 16-bit dtype, or `torch.int8` for the rows of
            `fasterattn.quantize`. Rounding changes the model's results.
    """

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype | None = None) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config must be the model's config, got {type(config).__name__}")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype in _STORED):
            raise ValueError(
                f"dtype must be None, torch.bfloat16, torch.float16 or torch.int8, got {dtype!r}"
            )
        if config.is_encoder_decoder:
            raise ValueError(
                f"config is that of an encoder-decoder, {config.model_type}, which needs "
                "transformers' EncoderDecoderCache"
            )
        super().__init__(config=config)
        self.layers = [_in_place_of(layer, dtype) for layer in self.layers]


def _in_place_of(layer: Any, dtype: torch.dtype | None) -> Any:
    if type(layer) is DynamicLayer:
        return _Layer(dtype)
    if type(layer) is DynamicSlidingWindowLayer:
        return _SlidingLayer(dtype, sliding_window=layer.sliding_window)
    if dtype is not None and isinstance(layer, CacheLayerMixin):
        raise ValueError(
            f"dtype must be None for this config, which needs a {type(layer).__name__}"
        )
    return layer  # a recurrent state, for instance


class _Room:
    """The memory `[B, H, slots, width]` of which a layer's keys, or its values, are some slots.

    transformers crops and selects by replacing those tensors. A slice is still found here, and
    anything else is copied into new room.
    """

    def __init__(self) -> None:
        self.slots: Tensor | None = None

    def extended(self, held: Tensor, new: Tensor) -> Tensor:
        """`held`, which may be empty and of any shape, and then `new`."""
        held = held if held.dim() == 4 else new[:, :, :0]
        if held.shape[:2] != new.shape[:2] or held.shape[3] != new.shape[3]:
            raise ValueError(
                f"the cache holds rows {list(held.shape)}, and cannot take {list(new.shape)}; "
                "make a new one for another batch or model"
            )
        if torch.compiler.is_compiling() or held.requires_grad or new.requires_grad:
            self.slots = None
            return torch.cat([held, new], 2)
        length, first = held.shape[2] + new.shape[2], self.first_slot_of(held)
        if self.slots is None or first is None or first + length > self.slots.shape[2]:
            self.slots, first = _room_for(held, length), 0
        self.slots[:, :, first + held.shape[2] : first + length] = new
        return self.slots[:, :, first : first + length]

    def trimmed(self, held: Tensor, length: int) -> Tensor:
        """The last `length` rows. Room that a long prompt took is given up."""
        held = held[:, :, max(held.shape[2] - length, 0) :]
        if self.slots is None or self.slots.shape[2] <= _with_spare(_with_spare(length)):
            return held
        self.slots = _room_for(held, length)
        return self.slots[:, :, :length]

    def first_slot_of(self, held: Tensor) -> int | None:
        """None unless it is a run of slots that may be written to."""
        slots = self.slots
        if slots is None or held.untyped_storage() is not slots.untyped_storage():
            return None
        if slots.is_inference() and not torch.is_inference_mode_enabled():
            return None
        is_run = held.stride() == slots.stride() and held.shape[:2] == slots.shape[:2]
        return int(held.storage_offset()) // slots.stride(2) if is_run else None


def _with_spare(length: int) -> int:
    """Growing by a quarter copies each row four times in all."""
    return length + max(length // 4, _LEAST_SPARE_ROWS)


def _room_for(held: Tensor, length: int) -> Tensor:
    slots = held.new_empty(*held.shape[:2], _with_spare(length), held.shape[3])
    slots[:, :, : held.shape[2]] = held
    return slots


class _Layer(DynamicLayer):
    keys: Any
    values: Any

    def __init__(self, dtype: torch.dtype | None, **of_base: Any) -> None:
        super().__init__(**of_base)
        self.stored_dtype = None if dtype is None else _STORED[dtype]
        self.rooms = _Room(), _Room()

    def __copy__(self) -> "_Layer":
        """A shallow copy must not append to the same slots."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), rooms=(_Room(), _Room()))
        return twin

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        keys, values = self._append(
            quantised.stored_as(key_states, self.stored_dtype or key_states.dtype),
            quantised.stored_as(value_states, self.stored_dtype or value_states.dtype),
        )
        return for_the_model(keys, key_states.dtype), for_the_model(values, value_states.dtype)

    def reset(self) -> None:
        super().reset()
        self.rooms = _Room(), _Room()

    def reorder_cache(self, beam_idx: Any) -> None:
        """In place, and only the beams that change."""
        pairs = zip(self.rooms, (self.keys, self.values), strict=True)
        is_in_place = self.get_seq_length() and all(
            room.first_slot_of(x) is not None for room, x in pairs
        )
        if not is_in_place or len(beam_idx) != len(self.keys):
            return super().reorder_cache(beam_idx)
        sources = beam_idx.to(self.keys.device)
        targets = torch.arange(len(sources), device=sources.device)
        if sources.is_cpu:  # elsewhere, finding them would wait for the device
            targets = targets[sources != targets]
        for held in (self.keys, self.values):
            held[targets] = held.index_select(0, sources[targets])

    def _append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the rows that the new tokens may attend to."""
        self.keys, self.values = map(
            _Room.extended, self.rooms, (self.keys, self.values), (keys, values)
        )
        return self.keys, self.values


class _SlidingLayer(_Layer, DynamicSlidingWindowLayer):
    def _append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        held, behind = super()._append(keys, values), self.sliding_window - 1
        self.cumulative_length += keys.shape[2]
        if not getattr(self, "record_past", False):  # as assisted generation asks, to crop later
            self.keys, self.values = map(_Room.trimmed, self.rooms, held, (behind, behind))
        seen = slice(-behind - keys.shape[2], None)
        return held[0][:, :, seen], held[1][:, :, seen]
