"""fasterattn and its peers. Each is set up for a workload, and returns the call to time."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from workloads import Workload

import fasterattn
from fasterattn._bench import peers

OURS = "fasterattn"
Call = Callable[[], Tensor]
_SDPA_BACKENDS = {
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def ours(case: Workload, operands: list[Tensor], options: dict[str, Any]) -> Call:
    """A mask is passed as a bool tensor, so its classification is timed too."""
    return functools.partial(fasterattn.attention, *operands, **options, backend="triton")


def sdpa(case: Workload, operands: list[Tensor], options: dict[str, Any]) -> Call:
    return peers.sdpa(*operands, options)


def forced_backend(name: str) -> contextlib.AbstractContextManager[Any]:
    """To be entered around a contender's timing, so that it does not pay for the switch."""
    return sdpa_kernel(_SDPA_BACKENDS[name]) if name in _SDPA_BACKENDS else contextlib.nullcontext()


def flex(case: Workload, operands: list[Tensor], options: dict[str, Any]) -> Call:
    """Its block mask is built beforehand."""
    device, length = operands[0].device.type, case.shape[2]
    rule, blocks = case.rule(device), None
    if rule is not None:
        blocks = create_block_mask(
            lambda b, h, i, j: rule(b, i, j), case.shape[0], None, length, length, device
        )
    return functools.partial(_compile(flex_attention, device), *operands, block_mask=blocks)


def textbook(case: Workload, operands: list[Tensor], options: dict[str, Any]) -> Call:
    return peers.textbook(*operands, options)


def compiled_textbook(case: Workload, operands: list[Tensor], options: dict[str, Any]) -> Call:
    return _compile(textbook(case, operands, options), operands[0].device.type)


def _compile(function: Callable[..., Tensor], device: str) -> Callable[..., Tensor]:
    """A rehearsal traces the function, but does not wait for a C++ compiler."""
    torch.compiler.reset()
    torch._functorch.config.donated_buffer = False  # so that one backward pass can be repeated
    return torch.compile(
        function, dynamic=False, backend="eager" if device == "cpu" else "inductor"
    )


CONTENDERS: dict[str, Callable[[Workload, list[Tensor], dict[str, Any]], Call]] = {
    OURS: ours,
    **dict.fromkeys(_SDPA_BACKENDS, sdpa),
    "flex": flex,
    "textbook": textbook,
    "textbook-compiled": compiled_textbook,
}
