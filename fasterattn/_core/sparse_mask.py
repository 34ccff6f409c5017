"""A mask stored by tile, whose size and cost follow what is visible."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fasterattn._core import checks, mask_limits, mask_mods, mask_patterns
from fasterattn._core.mask_damage import sound_copy
from fasterattn._core.mask_tiles import Tiles, from_parts
from fasterattn._core.tile_bits import sorted_lines, tiles_to_dense
from fasterattn._core.torch_internals import (
    AttributeKey,
    is_filled_after_unpickling,
    outside_compiler,
    register_container,
)

_STORED = ("_shape", "_offsets", "_columns", "_kinds", "_patterns")  # what a pickle holds


class SparseMask:
    """A reusable `mask=` that lists the visible 64 x 64 tiles, with bits for the partial ones.

    Build one with `longformer`, `bigbird`, `documents`, `from_dense` or `from_mask_mod`. Each
    raises `ValueError` past 2**26 tokens, or if it would have to look at more than 2**22 tiles.
    """

    _lines: Sequence[Tensor] = ()  # see `sorted_lines`; without them, a GPU sorts in each call

    def __init__(self, shape: Sequence[int], tiles: Sequence[Tensor]) -> None:
        """Not public. A file that `torch.load` opens can call it, so it trusts nothing."""
        self._hold(shape, sound_copy(shape, tiles))

    @property
    def shape(self) -> torch.Size:
        """The shape of `to_dense()`."""
        return self._shape

    def __fx_create_arg__(self, tracer: "torch.fx.Tracer") -> "torch.fx.Node":
        """A traced graph holds a mask as it does a constant tensor."""
        name = tracer.get_fresh_qualname("_sparse_mask")
        setattr(tracer.root, name, self)
        return tracer.create_node("get_attr", name, (), {})

    @property
    def _spans(self) -> Tensor:
        return self._lines[0]

    @property
    def _entries(self) -> Tensor:
        return self._lines[1]

    @property
    def device(self) -> torch.device:
        return self._offsets.device

    @classmethod
    def longformer(
        cls, length: int, window: int, global_tokens: Iterable[int] = ()
    ) -> "SparseMask":
        """Each token sees `window` keys on each side; global tokens see and are seen by all."""
        with torch.device("cpu"):
            length, tiles = mask_patterns.longformer(length, window, global_tokens)
        return cls._built((length, length), tiles)

    @classmethod
    def bigbird(
        cls,
        length: int,
        block_size: int = 64,
        window_blocks: int = 3,
        global_blocks: int = 2,
        random_blocks: int = 3,
        seed: int = 0,
    ) -> "SparseMask":
        """Window, global and random blocks of `block_size` tokens.

        A block sees the `window_blocks` (an odd number) centred on it, the first `global_blocks`,
        which themselves see everything, and `random_blocks` of the others, drawn from `seed`.
        """
        with torch.device("cpu"):
            length, tiles = mask_patterns.bigbird(
                length, block_size, window_blocks, global_blocks, random_blocks, seed
            )
        return cls._built((length, length), tiles)

    @classmethod
    def documents(cls, lengths: Iterable[int]) -> "SparseMask":
        """Documents of these lengths, end to end; a token sees only its own."""
        with torch.device("cpu"):
            length, tiles = mask_patterns.documents(lengths)
        return cls._built((length, length), tiles)

    @classmethod
    def from_dense(cls, mask: Tensor) -> "SparseMask":
        """The tiles of a bool `[..., L, S]` mask (True = attend), on its device."""
        checks.check_tensor("mask", mask)
        if mask.dtype is not torch.bool:
            raise TypeError(f"mask must be bool (True = attend), got {mask.dtype}")
        if mask.dim() < 2:
            raise ValueError(f"mask has shape {list(mask.shape)}, expected [..., L, S]")
        mask_limits.check_whole("mask", mask.shape)

        def part_of(matrices: range, rows: range, keys: range) -> Tensor:
            part = mask[None, ..., rows.start : rows.stop, keys.start : keys.stop]
            numbers = torch.arange(matrices.start, matrices.stop, device=mask.device)
            return part[torch.unravel_index(numbers, part.shape[:-2])]

        return cls._built(mask.shape, from_parts(mask.shape, part_of)).to(mask.device)

    @classmethod
    @outside_compiler
    def from_mask_mod(
        cls,
        mask_mod: mask_mods.MaskMod,
        batch: int | None,
        heads: int | None,
        queries: int,
        keys: int,
    ) -> "SparseMask":
        """The mask of FlexAttention's `mask_mod(b, h, q_idx, kv_idx)`, on torch's default device.

        `batch` or `heads` of None shares one mask along that axis: the one at index 0. Every pair
        is evaluated now, a million at a time, so later changes to captured tensors have no effect.
        It cannot be a part of a compiled graph.
        """
        shape, tiles = mask_mods.evaluate(mask_mod, batch, heads, queries, keys)
        return cls._built(shape, tiles).to(torch.get_default_device())

    def to_dense(self) -> Tensor:
        """The bool mask, `[..., L, S]`."""
        return tiles_to_dense(*self._tiles(), self.shape[-2:])

    def to(self, device: torch.device | str | int) -> "SparseMask":
        """The same mask on `device`."""
        if isinstance(device, torch.dtype | Tensor):
            raise TypeError(f"device must be a torch.device, a name or an index, got {device}")
        tiles, lines = ([x.to(device) for x in some] for some in (self._tiles(), self._lines))
        return self._built(self.shape, tiles, lines)

    def __repr__(self) -> str:
        return (
            f"SparseMask(shape={list(self.shape)}, visible_tiles={len(self._columns)}, "
            f"device='{self.device}')"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED}

    def __setstate__(self, state: Any) -> None:
        shape, *tiles = (state.get(name) if isinstance(state, dict) else None for name in _STORED)
        if any(isinstance(x, Tensor) and is_filled_after_unpickling(x) for x in tiles):
            vars(self).clear()
            self._unread = shape, tiles
        else:
            SparseMask.__init__(self, shape, tiles)  # type: ignore[arg-type]

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Checks and takes up, on first use, tensors that had no data yet in `__setstate__`."""
            if name in _STORED and "_unread" in vars(self):
                SparseMask.__init__(self, *self._unread)
                del self._unread
            return object.__getattribute__(self, name)

    def _tiles(self) -> Tiles:
        return self._offsets, self._columns, self._kinds, self._patterns

    @classmethod
    def _built(
        cls, shape: Sequence[int], tiles: Sequence[Tensor], lines: Sequence[Tensor] = ()
    ) -> "SparseMask":
        """From tensors that we made, which need no check."""
        mask = object.__new__(cls)
        mask._hold(shape, tiles, lines)
        return mask

    def _hold(
        self, shape: Sequence[int], tiles: Sequence[Tensor], lines: Sequence[Tensor] = ()
    ) -> None:
        offsets, columns, kinds, _ = tiles
        self._shape = torch.Size(shape)
        self._offsets, self._columns, self._kinds, self._patterns = _for_training(tiles)
        self._lines = _for_training(lines or sorted_lines(offsets, columns, kinds, shape[-1]))


def _for_training(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Autograd cannot save a tensor that was made under `inference_mode`."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return tensors
    with torch.inference_mode(False):
        return [tensor.clone() if tensor.is_inference() else tensor for tensor in tensors]


# So that a mask may be an input of an exported program.
_PARTS = (*_STORED[1:], "_spans", "_entries")


def _flatten(mask: SparseMask) -> tuple[list[Tensor], list[int]]:
    return [*mask._tiles(), *mask._lines], list(mask.shape)


def _unflatten(parts: Iterable[Any], shape: list[int]) -> SparseMask:
    """The parts need not be tensors."""
    mask = object.__new__(SparseMask)
    mask._offsets, mask._columns, mask._kinds, mask._patterns, *mask._lines = parts
    mask._shape = torch.Size(shape)
    return mask


def _flatten_with_keys(mask: SparseMask) -> tuple[list[tuple[Any, Tensor]], list[int]]:
    parts, shape = _flatten(mask)
    return [*zip(map(AttributeKey, _PARTS), parts, strict=True)], shape


register_container(
    SparseMask,
    _flatten,
    _unflatten,
    serialized_type_name="fasterattn.SparseMask",
    flatten_with_keys_fn=_flatten_with_keys,
)
