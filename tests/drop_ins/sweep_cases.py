"""What the sweep asks of each architecture."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from drop_ins import tiny_models

PACKED = "packed"  # starts the name of each case that an architecture may refuse


class Case(NamedTuple):
    run: Callable  # a model to one tensor
    reference: Callable | None = None  # for the model's own attention, if that needs another way


def cases_for(model):
    if (media := tiny_models.other_inputs(model)) is not None:
        cases = {"media": Case(lambda m: tiny_models.prediction(m, _in_dtype(media, m.dtype)))}
        return cases | _with_weights(media)
    plain, left, right = (tiny_models.text_inputs(model, side) for side in (None, "left", "right"))
    runs = {
        "plain": lambda m: tiny_models.prediction(m, plain),
        "left": lambda m: tiny_models.prediction(m, left),
        "right": lambda m: tiny_models.prediction(m, right),
    }
    if model.can_generate():
        static = {"cache_implementation": "static"}
        runs |= {
            "dynamic": lambda m: tiny_models.generated_logits(m, left),
            "unpadded dynamic": lambda m: tiny_models.generated_logits(m, plain),
            "static": lambda m: tiny_models.generated_logits(m, left, **static),
            "unpadded static": lambda m: tiny_models.generated_logits(m, plain, **static),
            "last logits": lambda m: m(**plain, logits_to_keep=3)[0],
        }
    return {name: Case(run) for name, run in runs.items()} | _with_weights(plain) | _packed()


def _with_weights(inputs):
    def weights(model):
        found = model(**_in_dtype(inputs, model.dtype), output_attentions=True)
        return torch.cat([layer.flatten() for layer in _weights_in(found)])

    return {"weights": Case(weights), "weights in training": Case(_in_training(weights))}


def _weights_in(output, is_weights=False):
    if isinstance(output, dict):
        for name, part in output.items():
            yield from _weights_in(part, name.endswith("attentions"))
    elif isinstance(output, tuple | list):
        for part in output:
            yield from _weights_in(part, is_weights)
    elif is_weights and output is not None:
        yield output


def _packed():
    """Each sequence must get what it gets alone. The row ends in padding if there is no cache."""
    lengths = tiny_models.PACKED_LENGTHS
    padded = tiny_models.packed_inputs(padding=2)
    sequences = padded["input_ids"].split((*lengths, 2), 1)[:-1]
    whole = tiny_models.packed_inputs() | {"input_ids": torch.cat(sequences, 1)}
    numbers = (whole["position_ids"] == 0).cumsum(1).int() - 1

    def outputs(model, inputs):
        if model.config.is_encoder_decoder:
            inputs = inputs | {"decoder_input_ids": inputs["input_ids"]}
            inputs["decoder_position_ids"] = inputs["position_ids"]
        output = model(**inputs)[0]
        if output.shape[:2] != inputs["input_ids"].shape:
            raise ValueError("it gives no output for each token")
        return output

    def alone(model):
        rows = [{"input_ids": x, "position_ids": torch.arange(x.shape[1])[None]} for x in sequences]
        return torch.cat([outputs(model, row) for row in rows], 1)

    def packed(inputs, **keywords):
        return lambda model: outputs(model, inputs | keywords)[:, : sum(lengths)]

    return {
        PACKED: Case(packed(whole), alone),
        f"{PACKED} with seq_idx": Case(packed(whole, seq_idx=numbers), alone),
        f"{PACKED} with padding": Case(packed(padded, use_cache=False), alone),
        f"{PACKED} in training": Case(_in_training(packed(whole)), _in_training(alone)),
    }


def _in_training(run):
    def on_a_copy(model):  # training changes running statistics
        with torch.enable_grad():
            return run(copy.deepcopy(model).train()).detach()

    return on_a_copy


def _in_dtype(inputs, dtype):
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
