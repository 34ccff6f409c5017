"""Padding masks, and what a model that leaves the padding out must still get right."""

import contextlib

import torch
import transformers
from drop_ins import tiny_models

from fasterattn.huggingface import _unpadded_models


def _mask(*rows):
    return torch.tensor([[int(token == "x") for token in row] for row in rows])


MASKS = {
    "right": _mask("xxxxxxxxxxxx", "xxx.........", "xxxxxxxx...."),
    "left": _mask("xxxxxxxxxxxx", ".........xxx", "....xxxxxxxx"),
    "holes": _mask("x.xx..xxxx.x", "..xx....x...", "xxx..xxx...."),
    "empty row": _mask("xxxxxxxxxx..", "............", "xxxxx......."),
}


def at_real_tokens(output, mask):
    """A model's results, without what they hold for padded tokens, which must only be finite."""
    real, found = mask.flatten(0, -2).bool(), []
    for name, result in output.items():
        for x in result if isinstance(result, tuple) else [result]:
            if not isinstance(x, torch.Tensor):
                continue
            if name == "attentions":
                x = x.transpose(1, 2)
            if x.shape[:2] == real.shape:
                assert x[~real].isfinite().all(), name
                x = x[real]
            found.append(x)
    return found


def labels_for(model, inputs):
    """As keywords; none for a model whose loss needs more."""
    ids, mask, name = inputs["input_ids"], inputs["attention_mask"], type(model).__name__
    if name.endswith(("ForSequenceClassification", "ForMultipleChoice")):
        return {"labels": torch.arange(len(ids)) % 2}
    if name.endswith("ForQuestionAnswering"):
        return {"start_positions": mask.argmax(1), "end_positions": mask.argmax(1)}
    if name.endswith("ForTokenClassification"):
        return {"labels": (ids % 2).masked_fill(mask == 0, -100)}
    if name.endswith("ForMaskedLM") or model.can_generate():
        return {"labels": (ids % tiny_models.VOCABULARY).masked_fill(mask == 0, -100)}
    return {}


def within_blocks(model):
    models = [x for x in model.modules() if isinstance(x, transformers.PreTrainedModel)]
    blocks = [block for x in models for block in _unpadded_models.layers_of(x)]
    return [module for block in blocks for module in block.modules()]


@contextlib.contextmanager
def counting_rows(model):
    """Yields the number of tokens that each call of a linear layer in its blocks was given."""
    rows = []

    def count(_, arguments):
        rows.append(arguments[0].shape[:-1].numel())

    modules = within_blocks(model) or model.modules()
    linear = [x for x in modules if type(x).__name__.endswith(("Linear", "Conv1D"))]
    with contextlib.ExitStack() as hooks:
        for module in linear:
            hooks.enter_context(module.register_forward_pre_hook(count))
        yield rows
