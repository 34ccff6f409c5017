"""Finds by trial what an architecture may be given, for the table that the package ships."""

import contextlib
import inspect
import re
from unittest import mock

from drop_ins.sweep_cases import PACKED
from transformers import PreTrainedModel

from fasterattn.huggingface import _architectures, _batches, _places
from fasterattn.huggingface._architectures import (
    FUSED_MASKS,
    PACKING,
    POSITIONS_AFTER_PADDING,
    TABLE,
    TWO_RESULTS,
    WEIGHTS_BEFORE_SINKS,
)

# Code that makes up for a skipped mask only under the name "sdpa" would not do so for ours. The
# cases need not reach it, so its mere presence denies fused masks.
_ASKS_FOR_SDPA = re.compile(r"_attn_implementation\b[^\n]*\"sdpa\"")


def learn(model, judge, has_two_results):
    """Tries the most that `model` might take, then less, until `judge()` names no failed case.

    `judge()` gives its verdict, that case, and whether any packed case matched. Returns the last
    verdict, and the config classes that were seen to bear each trait.
    """
    configs = {type(x).__name__ for x in _configs(model)}
    traits = {name: set() for name in TABLE} | {FUSED_MASKS: _may_fuse(model), PACKING: configs}
    traits[TWO_RESULTS] = configs if has_two_results else set()
    gave_up = False
    untried = [POSITIONS_AFTER_PADDING, WEIGHTS_BEFORE_SINKS]
    while True:
        with mock.patch.dict(TABLE, traits), _watching() as (attended, packed):
            verdict, failed, has_packed = judge()
        mend = POSITIONS_AFTER_PADDING if failed.startswith(PACKED) else WEIGHTS_BEFORE_SINKS
        if failed.startswith((PACKED, "weights")) and mend in untried:
            untried.remove(mend)
            traits[mend] = configs
        elif traits[PACKING] and (failed.startswith(PACKED) or not (failed or has_packed)):
            traits |= {PACKING: set(), POSITIONS_AFTER_PADDING: set()}
            if not (failed or packed):
                break
        elif failed and traits[FUSED_MASKS]:
            traits |= {FUSED_MASKS: set(), WEIGHTS_BEFORE_SINKS: set()}
            gave_up = True
        else:
            break
    seen = dict.fromkeys(TABLE, attended) | {PACKING: packed, POSITIONS_AFTER_PADDING: packed}
    granted = {name: sorted(traits[name] & seen[name]) for name in TABLE}
    return verdict, {
        "own": type(model.config).__name__,
        "seen": sorted(attended),
        "gave up": gave_up,
        **granted,
    }


def table_of(findings):
    """A config's own sweep outranks those of the models that it is a part of."""
    own = {each["own"]: each for each in findings}
    return {
        trait: sorted({x for each in findings for x in each[trait] if x in own.get(x, each)[trait]})
        for trait in TABLE
    }


def differs(finding, table):
    """Whether the table gives the architecture other traits than it was judged with."""
    return any(set(finding[x]) != set(table[x]) & {*finding["seen"], *finding[x]} for x in table)


def _models(model):
    return [each for each in model.modules() if isinstance(each, PreTrainedModel)]


def _configs(model):
    return [each.config for each in model.modules() if hasattr(each, "config")]


def _may_fuse(model):
    denied = {
        type(each.config).__name__
        for each in _models(model)
        if not _architectures.declares_fused_masks(each)
        or _ASKS_FOR_SDPA.search(inspect.getsource(inspect.getmodule(each)))
    }
    return {type(config).__name__ for config in _configs(model)} - denied


@contextlib.contextmanager
def _watching():
    """Yields the config classes under which attention has run, and those asked to pack."""
    attended, packed = set(), set()
    settings_of, obstacle = _places.settings_of, _batches._obstacle

    def on_attention(module, otherwise):
        root = _places.holder_of(module)
        holders = [x for x in _models(root) if module in set(x.modules())] if root else []
        configs = [x.config for x in (module, *holders) if hasattr(x, "config")]
        attended.update(type(config).__name__ for config in configs)
        return settings_of(module, otherwise)

    def on_packing(model, given):
        packed.add(type(model.config).__name__)
        return obstacle(model, given)

    with (
        mock.patch("fasterattn.huggingface._forward.settings_of", on_attention),
        mock.patch.object(_batches, "_obstacle", on_packing),
    ):
        yield attended, packed
