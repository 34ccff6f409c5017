"""Tells a packed batch at the way into a model, and fits it to the model or refuses it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from fasterattn._adapters.common import require
from fasterattn._core import checks
from fasterattn._core.eager import is_plain
from fasterattn.huggingface import _packed
from fasterattn.huggingface._architectures import (
    PACKING,
    POSITIONS_AFTER_PADDING,
    has,
    is_recurrent,
    is_transformers,
)
from fasterattn.huggingface._calls import Call, Offsets

_OF_PACKING = (
    "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "position_ids", "seq_idx",
)  # fmt: skip
_PAD = "pad the batch instead of packing it"
_TELL = "pass cu_seq_lens_q and cu_seq_lens_k (the collator's return_flash_attn_kwargs=True)"

Given = dict[str, Any]  # the arguments of a model, by name


def prepare(
    model: PreTrainedModel, parameters: tuple[str, ...], given: Given, outer: Call | None
) -> tuple[Offsets | None, Given]:
    """The offsets if the model's text is packed, and those of its arguments that must change."""
    inherited = outer.handed_down if outer else None
    is_told = given.get("cu_seq_lens_q") is not None or given.get("cu_seq_lens_k") is not None
    may_restart = given.get("position_ids") is not None and not (outer and outer.is_transformers)
    if not (inherited or is_told or may_restart):
        return None, {}
    text = text_of(given)
    if text is None:  # a tower, which is handed the keywords of the text
        if is_told and outer is None:
            raise ValueError(_refusal(model, f"is given no text that they could describe; {_PAD}"))
        return None, {}

    offsets = inherited
    if inherited is None:
        offsets = _told(given, text) if is_told else _from_positions(given, text)
    if offsets is None:
        return None, {}
    obstacle = None if classifies(type(model)) else _obstacle(model, given)
    if isinstance(offsets.are_several, Tensor) and (obstacle or _must_count(model, given)):
        reason = obstacle or f"cannot count the sequences of position_ids in a graph; {_TELL}"
        require(~offsets.are_several, _refusal(model, reason))
        return None, {}
    if obstacle:
        raise ValueError(_refusal(model, obstacle))
    if classifies(type(model)):
        return None, _padded(model, given, offsets)
    changes: Given = {"return_dict": True} if _wants_tuple(model, given) else {}
    if "position_ids" in parameters or given.get("position_ids") is not None:
        changes["position_ids"] = _positions(model, given, offsets, text)
    if offsets.are_several is True and not (is_told or inherited) and is_transformers(type(model)):
        # As the collator would give them. Some layers choose their keys by these.
        starts, longest = offsets.query_starts.int(), int(offsets.query_starts.diff().max())
        changes |= dict(zip(_OF_PACKING, (starts, starts, longest, longest), strict=False))
    return offsets, changes


def finish(
    model: PreTrainedModel, given: Given, offsets: Offsets, output: Any, outer: Call | None
) -> Any:
    """Gives a pooler each sequence. Any other result for a whole row is refused."""
    named = output if isinstance(output, dict) else {}
    if named.get("pooler_output") is not None:
        pooled, pooler = None, getattr(model, "pooler", None)
        if type(pooler).__name__.endswith("Pooler") and pooler is not None:  # of the first token
            tokens = output["last_hidden_state"].flatten(0, 1)
            pooled = pooler(tokens[offsets.query_starts[:-1].clamp(max=len(tokens) - 1), None])
        if pooled is not None or outer is None:
            output = type(output)(**{**named, "pooler_output": pooled})
    if outer is None:
        results = named or dict(enumerate(output if isinstance(output, tuple) else [output]))
        for name, result in results.items():
            is_cut = name == "pooler_output" or "logits_to_keep" in given
            if isinstance(result, Tensor) and not is_cut and _is_of_rows(result, offsets.tokens):
                reason = f"gives its result {name!r} for a row, not for each sequence; {_PAD}"
                require(~torch.as_tensor(offsets.are_several), _refusal(model, reason))
    return output.to_tuple() if _wants_tuple(model, given) else output


def _wants_tuple(model: PreTrainedModel, given: Given) -> bool:
    """Of a model with a pooler, whose result is found by its name."""
    return given.get("return_dict") is False and getattr(model, "pooler", None) is not None


def _is_of_rows(result: Tensor, tokens: tuple[int, ...]) -> bool:
    return result.dim() in (1, 2) and len(result) == tokens[0] and result.shape != tokens


def _refusal(model: PreTrainedModel, reason: str) -> str:
    return f"fasterattn cannot keep packed sequences apart, as {type(model).__name__} {reason}"


def text_of(given: Given) -> Tensor | None:
    """[B, L] or [B, L, features]."""
    text = given.get("input_ids")
    text = given.get("inputs_embeds") if text is None else text
    return text if isinstance(text, Tensor) and text.dim() in (2, 3) else None


def _told(given: Given, text: Tensor) -> Offsets:
    starts = [_packed.checked_offsets(x, given.get(f"cu_seq_lens_{x}"), text.device) for x in "qk"]
    return Offsets(starts[0], starts[1], tuple(text.shape[:2]), len(starts[0]) > len(text) + 1)


def _from_positions(given: Given, text: Tensor) -> Offsets | None:
    """A collator marks each sequence by counting its positions from the same number again."""
    positions, mask = given["position_ids"], given.get("attention_mask")
    batch, length = text.shape[:2]
    is_padding = isinstance(mask, Tensor) and mask.dim() == 2
    if length == 1 or not isinstance(positions, Tensor) or not (mask is None or is_padding):
        return None  # any other mask says all
    if positions.dim() == 3 and len(positions) == 4:  # those of the text, then three for images
        positions = positions[0]
    if positions.dim() != 2 or positions.shape[1] != length or positions.is_floating_point():
        return None

    positions = positions.expand(batch, length)
    beyond = torch.iinfo(positions.dtype).max
    if mask is not None:
        positions = positions.masked_fill(mask[:, -length:] == 0, beyond)
    is_real, steps, rising = positions != beyond, positions.diff(), positions.sort().values
    is_first = is_real & (positions == rising[:, :1])
    repeats = ((rising.diff() == 0) & (rising[:, 1:] != beyond)).any(1)
    restarts = (is_first.sum(1) > 1) | (repeats & ((steps < 0) & is_real[:, :-1]).any(1))
    is_clear = torch.zeros_like(restarts)
    if mask is None:
        is_clear = (is_first[:, 1:] | (steps == 1)).all(1) & ~is_first.all(1)
        restarts = restarts | (is_clear & is_first[:, 1:].any(1))
    is_readable = is_plain((positions,)) or torch.jit.is_tracing()
    if is_readable and not checks.flag("whether position_ids start again", restarts.any()):
        return None
    require(
        is_clear | ~restarts,
        "position_ids start again within a row, and fasterattn cannot tell whether that is a "
        f"packed batch: if so, {_TELL}; if not, pass a 4-D attention_mask",
    )
    if mask is not None:
        return None
    is_first = functional.pad(is_first[:, 1:] & restarts[:, None], (1, 0), value=True).flatten()
    tokens = torch.arange(batch * length, device=positions.device)
    # A graph has a start for each token, and the spare sequences are empty.
    starts = tokens[is_first] if is_readable else tokens.where(is_first, len(tokens)).sort().values
    starts = functional.pad(starts, (0, 1), value=batch * length)
    return Offsets(starts, starts, (batch, length), is_readable or restarts.any())


def _must_count(model: PreTrainedModel, given: Given) -> bool:
    """Whether the model runs otherwise on one sequence than on several."""
    has_cache = any(given.get(name) is not None for name in ("cache", "past_key_values"))
    is_shifted = has(type(model.config), POSITIONS_AFTER_PADDING)
    is_pooled = classifies(type(model)) or getattr(model, "pooler", None) is not None
    return has_cache or is_shifted or is_pooled


@torch.compiler.assume_constant_result
def classifies(model_class: type) -> bool:
    return any(x.__name__.endswith("ForSequenceClassification") for x in model_class.__mro__)


def _obstacle(model: PreTrainedModel, given: Given) -> str | None:
    """The table is of default configs, so the settings that are known to matter come first."""
    config = model.config
    if _has_two_directions(config, given):
        return f"makes a causal mask for layers that are flagged as bidirectional; {_PAD}"
    if not has(type(config), PACKING) or getattr(config, "trigram_input", False):
        return (
            "counts positions from the start of the row, mixes tokens outside its attention, or "
            f"was not tested; {_PAD}"
        )
    text: Any = text_of(given)
    if getattr(config, "attn_temperature_tuning", False) and text.shape[1] >= config.floor_scale:
        return f"scales its queries by their place in a row as long as this; {_PAD}"
    if is_recurrent(config) and given.get("seq_idx") is None:
        advice = "pass seq_idx too (the collator's return_seq_idx=True)"
        return f"has recurrent or convolutional layers; {advice}, or {_PAD}"
    if given.get("start_positions") is not None:
        return f"takes its loss over a whole row; {_PAD}"
    return None


def _has_two_directions(config: Any, given: Given) -> bool:
    """Whether a sequence alone would follow the layers' flag, and a packed one the model's mask."""
    if config.model_type not in ("gemma", "gemma2", "paligemma"):
        return False
    is_told = any(given.get(name) is not None for name in ("attention_mask", "token_type_ids"))
    return not is_told and bool(getattr(config, "text_config", config).use_bidirectional_attention)


def _positions(model: PreTrainedModel, given: Given, offsets: Offsets, text: Tensor) -> Tensor:
    """Each sequence's, as the model would count them alone."""
    positions = given.get("position_ids")
    if positions is None:
        tokens, sequence = _packed.locate(offsets.query_starts, *text.shape[:2])
        positions = tokens - offsets.query_starts[sequence]
    if has(type(model.config), POSITIONS_AFTER_PADDING):  # for which no real token is at 0
        first = model.config.get_text_config().pad_token_id + 1
        positions = positions + (positions[:, :1] == 0) * first
    return positions


def _padded(model: PreTrainedModel, given: Given, offsets: Offsets) -> Given:
    """A row for each sequence, as a head that gives one result for a row needs."""
    labels, mask, starts = given.get("labels"), given.get("attention_mask"), offsets.query_starts
    if given.get("input_ids") is None or (mask is not None and mask.dim() != 2):
        raise ValueError(_refusal(model, f"needs input_ids and no 4-D attention_mask; {_PAD}"))
    if (pad := getattr(model.config.get_text_config(), "pad_token_id", None)) is None:
        raise ValueError(_refusal(model, "needs a row for each; set its config's pad_token_id"))
    if labels is not None and len(labels) != len(starts) - 1:
        raise ValueError(
            f"labels has shape {list(labels.shape)}, expected one label or row of labels for each "
            f"of the {len(starts) - 1} packed sequences"
        )
    places = starts[:-1, None] + torch.arange(int(starts.diff().max()), device=starts.device)
    is_padding = places >= starts[1:, None]

    def by_sequence(fill: int, tokens: Tensor) -> Tensor:
        return tokens.flatten()[places.masked_fill(is_padding, 0)].masked_fill(is_padding, fill)

    given = given | {
        "attention_mask": torch.ones_like(given["input_ids"]) if mask is None else mask
    }
    changes: Given = {
        name: by_sequence(pad if name == "input_ids" else 0, x)
        for name, x in given.items()
        if name != "labels" and isinstance(x, Tensor) and x.shape == offsets.tokens
    }
    return changes | {name: None for name in _OF_PACKING if name in given}
