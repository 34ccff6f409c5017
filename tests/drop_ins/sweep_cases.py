"""What the sweep asks of each architecture."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from drop_ins import tiny_models
from transformers import PreTrainedModel

PACKED = "packed"  # starts the name of each case that an architecture may refuse


class Case(NamedTuple):
    run: Callable  # a model to one tensor
    reference: Callable | None = None  # for the model's own attention, if that needs another way


def cases_for(model):
    if (media := tiny_models.other_inputs(model)) is not None:

        def run(model):
            return tiny_models.prediction(model, _in_dtype(media, model.dtype))

        cases = {"media": Case(run), "gradients": Case(_gradients(run))}
        return cases | _with_weights(media) | _towers(model)
    plain, left, right = (tiny_models.text_inputs(model, side) for side in (None, "left", "right"))
    runs = {
        "plain": lambda m: tiny_models.prediction(m, plain),
        "left": lambda m: tiny_models.prediction(m, left),
        "right": lambda m: tiny_models.prediction(m, right),
    }
    runs |= {"gradients": _gradients(runs["plain"]), "padded gradients": _gradients(runs["right"])}
    if model.can_generate():
        static = {"cache_implementation": "static"}
        runs |= {
            "dynamic": lambda m: tiny_models.generated_logits(m, left),
            "unpadded dynamic": lambda m: tiny_models.generated_logits(m, plain),
            "static": lambda m: tiny_models.generated_logits(m, left, **static),
            "unpadded static": lambda m: tiny_models.generated_logits(m, plain, **static),
            "last logits": lambda m: m(**plain, logits_to_keep=3)[0],
        }
    cases = {name: Case(run) for name, run in runs.items()}
    return cases | _with_weights(plain) | _towers(model) | _packed()


def _towers(model):
    """Each model within it that takes images or sound, called by itself."""

    def cases(path, inputs):
        def run(model):
            return tiny_models.prediction(model.get_submodule(path), _in_dtype(inputs, model.dtype))

        return {f"tower {path}": Case(run), f"gradients of tower {path}": Case(_gradients(run))}

    found, covered = {}, set()
    for path, tower in model.named_modules():
        is_tower = isinstance(tower, PreTrainedModel) and tower.config is not model.config
        if is_tower and tower not in covered and (inputs := tiny_models.other_inputs(tower)):
            covered.update(tower.modules())
            found |= cases(path, inputs)
    return found


def _gradients(run):
    """Those of all the parameters, as one tensor."""

    def gradients(model):
        model = copy.deepcopy(model)  # some keep a state, which would now have a graph
        with torch.enable_grad():
            output, learned = run(model), [x for x in model.parameters() if x.requires_grad]
            seed = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
            found = torch.autograd.grad(output, learned, seed.to(output), materialize_grads=True)
        return torch.cat([x.flatten() for x in found])

    return gradients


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
    by_positions = {name: whole[name] for name in ("input_ids", "position_ids")}
    numbers = (whole["position_ids"] == 0).cumsum(1).int() - 1

    def outputs(model, inputs):
        if model.config.is_encoder_decoder:
            inputs = inputs | {"decoder_input_ids": inputs["input_ids"]}
            if "position_ids" in inputs:
                inputs["decoder_position_ids"] = inputs["position_ids"]
        output = model(**inputs)[0]
        if output.shape[:2] != inputs["input_ids"].shape:
            raise ValueError("it gives no output for each token")
        return output

    def alone(model):
        return torch.cat([outputs(model, {"input_ids": x}) for x in sequences], 1)

    def packed(inputs, **keywords):
        return lambda model: outputs(model, inputs | keywords)[:, : sum(lengths)]

    return {
        PACKED: Case(packed(whole), alone),
        f"{PACKED} with seq_idx": Case(packed(whole, seq_idx=numbers), alone),
        f"{PACKED} with padding": Case(packed(padded, use_cache=False), alone),
        f"{PACKED} by positions": Case(packed(by_positions), alone),
        f"{PACKED} in training": Case(_in_training(packed(whole)), _in_training(alone)),
        f"{PACKED} gradients": Case(_gradients(packed(whole)), _gradients(alone)),
    }


def _in_training(run):
    def on_a_copy(model):  # training changes running statistics
        with torch.enable_grad():
            return run(copy.deepcopy(model).train()).detach()

    return on_a_copy


def _in_dtype(inputs, dtype):
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
