"""Finds the model classes of transformers that give their own results under `unpad=True`.

    PYTHONPATH=tests python -m drop_ins.sweep_unpadded [MODEL_TYPE ...] [--learn]

It exits with 1 if one that the package's table lists does not. With --learn it tries every class,
and writes the table.
"""

import argparse
import copy
import functools
import gc
import inspect
import json
import re
import sys
import warnings
from unittest import mock

import torch
import transformers
from drop_ins import publish_sweep, sweep, tiny_models
from drop_ins.padded_batches import MASKS, at_real_tokens, counting_rows, labels_for, within_blocks

import fasterattn
from fasterattn.huggingface import _architectures, _unpadded_models

TABLE = publish_sweep.UNPADDED
QUALIFIES = "qualifies"
# The two models run in float64, so only a part that computes in float32 leaves this much.
_TOLERANCE = 1e-5
# Llama 4 scales its queries by their place in the row, but only in some layers of a long row. The
# cases need not reach such code, so its mere presence disqualifies.
_COUNTS_TOKENS = re.compile(r"arange\(|cumsum\(|roll\(|get_seq_length|[cC]onv1d|capacity")


def check(model_type):
    """For each of its classes, `QUALIFIES` or why not."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    # Under additive masks a query that sees nothing sees every key. MPNet has no such query.
    if not _architectures.has(config_class, _architectures.FUSED_MASKS) and model_type != "mpnet":
        return {}
    if _architectures.has(config_class, _architectures.TWO_RESULTS) or config_class.sub_configs:
        return {}
    first = next(_built(model_type), None)
    if first is None or first.config.is_encoder_decoder:
        return {}
    source = vars(inspect.getmodule(first)).values()
    classes = [x for x in source if isinstance(x, type) and _is_model_of(x, first)]
    verdicts = {}
    for cls in classes:  # in the order of the source
        # A model qualifies only if those within it have.
        table = {cls.__name__, *(name for name, x in verdicts.items() if x == QUALIFIES)}
        with mock.patch.object(_unpadded_models, "TABLE", table):
            verdicts[cls.__name__] = _verdict(cls, first)
    return verdicts


def _built(model_type):
    for recipe in tiny_models.attempts(model_type):
        try:
            model = tiny_models.build(model_type, "eager", dropout=False, **recipe)
            is_finite = model(**tiny_models.text_inputs(model))[0].isfinite().all()
        except Exception:
            continue
        if is_finite:
            yield model


def _is_model_of(cls, first):
    is_model = issubclass(cls, transformers.PreTrainedModel) and "PreTrained" not in cls.__name__
    return is_model and cls.config_class is type(first.config)


def _verdict(cls, first):
    try:
        config = copy.deepcopy(first.config)
        if hasattr(config, "is_decoder"):
            config.is_decoder = cls.can_generate()
        config.pad_token_id = getattr(config, "pad_token_id", None) or 0
        own = cls._from_config(config, experts_implementation="eager")
        padded = fasterattn.convert(tiny_models.disturbed(own).double())
        unpadded = fasterattn.convert(copy.deepcopy(padded), unpad=True)
        if suspect := next(filter(_may_count_tokens, within_blocks(unpadded)), None):
            return f"{type(suspect).__name__} may go by a token's place in the row"
        for name, case in _cases(padded):
            try:
                expected = sweep.run(case, padded)
            except Exception:
                if "," not in name:
                    raise
                continue  # the model itself cannot do this
            with counting_rows(unpadded) as rows:
                found = sweep.run(case, unpadded)
            if not _agree(found, expected):
                return f"{name}: other results"
            if name == "right" and max(rows) in (MASKS[name].numel(), 2 * MASKS[name].numel()):
                return f"{name}: some layer ran padded"
    except Exception as error:
        return sweep.brief(error)
    return QUALIFIES


def _may_count_tokens(module):
    cls = type(module)
    return _architectures.is_transformers(cls) and _COUNTS_TOKENS.search(_source(cls))


_source = functools.cache(inspect.getsource)


def _cases(model):
    def results(inputs, **keywords):
        return lambda model: at_real_tokens(model(**inputs, **keywords), inputs["attention_mask"])

    for name, mask in MASKS.items():
        inputs = _inputs(model, mask)
        yield name, results(inputs)
        yield f"{name}, all outputs", results(inputs, output_hidden_states=True)
        if name == "empty row":
            continue
        yield f"{name}, weights", results(inputs, output_attentions=True)
        yield f"{name}, training", _training(results(inputs, **labels_for(model, inputs)))
        if model.can_generate():
            yield f"{name}, generation", _generation(inputs)
    if model.can_generate():
        yield "left, static cache", _generation(_inputs(model, MASKS["left"]), "static")


def _inputs(model, mask):
    """The padding has ids like any others, so that a head that goes by them is found out."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(4, tiny_models.VOCABULARY, mask.shape, generator=generator)
    if type(model).__name__.endswith("ForMultipleChoice"):
        ids, mask = (torch.stack([x, x.flip(0)], 1) for x in (ids, mask))
    return {"input_ids": ids, "attention_mask": mask}


def _training(results):
    def with_gradients(model):
        learned = [x for x in model.parameters() if x.requires_grad]
        with torch.enable_grad():
            found = results(model.train())
            model.eval()
            total = sum((x * torch.randn_like(x)).sum() for x in found)
            return [*found, *torch.autograd.grad(total, learned, materialize_grads=True)]

    return with_gradients


def _generation(inputs, cache=None):
    return lambda model: [tiny_models.generated_logits(model, inputs, cache_implementation=cache)]


def _agree(found, expected):
    scale = max(x.nan_to_num().abs().max() for x in expected)
    return len(found) == len(expected) and all(
        x.shape == y.shape and torch.allclose(x, y, 0, _TOLERANCE * scale, equal_nan=True)
        for x, y in zip(found, expected, strict=True)
    )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model_types", nargs="*", default=tiny_models.MODEL_TYPES)
    parser.add_argument("--learn", action="store_true", help="write the package's table")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")

    stored, is_wrong = json.loads(TABLE.read_text())["models"], False
    for model_type in arguments.model_types:
        with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
            verdicts = check(model_type)
        gc.collect()
        gc.freeze()  # or each full collection would walk all of transformers again
        for name, verdict in verdicts.items():
            print(f"{model_type:28}{name:48}{verdict}", flush=True)
        qualified = [name for name, verdict in verdicts.items() if verdict == QUALIFIES]
        is_wrong |= not set(stored.pop(model_type, ())) <= set(qualified)
        stored |= {model_type: qualified} if qualified else {}
    if arguments.learn:
        table = {"transformers": transformers.__version__, "models": dict(sorted(stored.items()))}
        TABLE.write_text(json.dumps(table, indent=0) + "\n")
    return is_wrong and not arguments.learn


if __name__ == "__main__":
    sys.exit(main())
