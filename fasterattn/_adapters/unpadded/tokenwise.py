"""Whether the modules in a layer treat each token alone, and so may see them in any arrangement."""

import functools

from torch import nn

from fasterattn._core.torch_internals import pre_hooks

# A subclass of these is taken at its word, as quantised and sharded ones are.
_KINDS = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Embedding)
# Of the file that holds a class's `forward`. The sweep vouches for transformers' own modules.
_AUTHORS = (
    "fasterattn.",
    "transformers.",
    "torch.nn.modules.activation",
    "torch.nn.modules.container",
    "torch.nn.modules.linear",
    "torch.nn.modules.module",  # it has no forward, and only holds parameters
    "torch.nn.utils.parametrize",
    "torch.ao.nn.quantized.dynamic.modules.linear",
    "torch.ao.nn.quantized.modules.linear",
    "torch.distributed.algorithms._checkpoint",
    "torch.distributed.fsdp",
    "peft.tuners.ia3",
    "peft.tuners.lora",
    "peft.utils",
)


def obstacle(part: nn.Module) -> str | None:
    """Why `part` may mix its tokens, or tell them apart by their place."""
    if not _is_tokenwise(type(part)):
        return f"it holds {type(part).__name__}, which may mix tokens"
    for hook in pre_hooks(part):
        if isinstance(hook, functools.partial) and str(hook.func.__module__).startswith("peft."):
            return "peft chooses its adapters by row or by position"
    # What a parametrization is given is a weight.
    children = [child for name, child in part.named_children() if name != "parametrizations"]
    return next(filter(None, map(obstacle, children)), None)


def _is_tokenwise(cls: type) -> bool:
    author = next(base for base in cls.__mro__ if "forward" in vars(base))
    return issubclass(cls, _KINDS) or author.__module__.startswith(_AUTHORS)
