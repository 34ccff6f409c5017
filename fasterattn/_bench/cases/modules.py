"""Cases that time a drop-in against the code that it replaces."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import fasterattn
from fasterattn import layers
from fasterattn._bench.harness.case import OURS, Case, Contest, errors_if_right
from fasterattn._bench.peers import textbook_from_scores
from fasterattn.testing._rule import deviation

# Calls a module on inputs of a dtype, and returns the tensor by which it is judged.
Run = Callable[[Any, torch.dtype], Tensor]


def module_contest(modules: dict[str, nn.Module], run: Run, training: bool) -> Contest:
    """The last of `modules` is plain PyTorch; in float64, it is the oracle."""

    def contender(module: nn.Module) -> Callable[[], object]:
        def step() -> object:
            with torch.set_grad_enabled(training):
                result = run(module, torch.float32)
            if training:
                result.square().mean().backward()
                module.zero_grad()
            return result

        return step

    @torch.no_grad()
    def check() -> dict[str, float]:
        outputs = {name: run(module.eval(), torch.float32) for name, module in modules.items()}
        *_, last = modules
        exact = run(copy.deepcopy(modules[last]).double(), torch.float64)
        for module in modules.values():
            module.train(training)
        return errors_if_right([deviation(n, x, outputs[last], exact) for n, x in outputs.items()])

    return Contest({name: contender(m.train(training)) for name, m in modules.items()}, check)


def _textbook_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As from-scratch modules have it: they scale the scores, and 0 in their mask hides a key."""
    hidden = None if mask is None else mask == 0
    return textbook_from_scores(query @ key.mT / math.sqrt(query.shape[-1]), value, hidden, {})


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """The only mask here is the causal one, which SDPA is best told of by its flag."""
    return nn.functional.scaled_dot_product_attention(query, key, value, is_causal=mask is not None)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


@dataclass(frozen=True)
class WeightsCase(Case):
    """`masked_self_attention` under a causal mask, returning its weights."""

    def prepare(self, device: torch.device, backend: str) -> Contest:
        inputs = torch.randn(3, *self.shape, device=device)
        mask = inputs.new_ones(self.shape[2], self.shape[2]).tril()
        functions: Any = {OURS: fasterattn.masked_self_attention, "textbook": _textbook_attention}
        return module_contest(
            {name: _Function(function) for name, function in functions.items()},
            lambda module, dtype: module(*inputs.to(dtype), mask)[0],
            training=False,
        )


@dataclass(frozen=True)
class MultiheadCase(Case):
    """`nn.MultiheadAttention` with its default arguments, which return the weights."""

    training: bool = False

    def prepare(self, device: torch.device, backend: str) -> Contest:
        batch, heads, length, size = self.shape
        theirs = nn.MultiheadAttention(heads * size, heads, batch_first=True)
        ours = fasterattn.nn.MultiheadAttention(heads * size, heads, batch_first=True)
        ours.load_state_dict(theirs.state_dict())
        x = torch.randn(batch, length, heads * size, device=device)
        return module_contest(
            {OURS: ours.to(device), "torch.nn": theirs.to(device)},
            lambda module, dtype: module(*[x.to(dtype)] * 3)[0],
            self.training,
        )


class _OtherAttention(nn.Module):
    """A `layers.MultiHeadAttention` with its projections, and another function between them."""

    def __init__(self, ours: layers.MultiHeadAttention, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attention, self.linear, self.function = ours.attention, ours.linear, function

    def forward(self, x: Tensor, mask: Tensor | None, memory: Tensor | None = None) -> Tensor:
        output = self.function(*self.attention(x, memory), mask)
        return self.linear(output.transpose(1, 2).flatten(2))


@dataclass(frozen=True)
class LayerCase(Case):
    """A whole `EncoderLayer` or `DecoderLayer`, feed-forward network included."""

    decoder: bool = False
    training: bool = False

    def prepare(self, device: torch.device, backend: str) -> Contest:
        batch, heads, length, size = self.shape
        width = heads * size
        layer = (layers.DecoderLayer if self.decoder else layers.EncoderLayer)(
            width, heads, 4 * width
        ).to(device)
        functions: dict[str, Callable[..., Tensor]] = {
            "sdpa": _sdpa,
            "textbook": lambda *arguments: _textbook_attention(*arguments)[0],
        }
        modules: dict[str, nn.Module] = {OURS: layer}
        for name, function in functions.items():
            modules[name] = other = copy.deepcopy(layer)
            for attribute, child in list(other.named_children()):
                if isinstance(child, layers.MultiHeadAttention):
                    setattr(other, attribute, _OtherAttention(child, function))
        x, memory = torch.randn(2, batch, length, width, device=device)
        causal = torch.ones(length, length, dtype=torch.bool, device=device).tril()

        def run(module: nn.Module, dtype: torch.dtype) -> Tensor:
            if self.decoder:
                return module(x.to(dtype), memory.to(dtype), None, causal)
            return module(x.to(dtype))

        return module_contest(modules, run, self.training)
