"""Checks every transformers architecture that builds small against its own eager attention.

    PYTHONPATH=tests python -m drop_ins.sweep [MODEL_TYPE ...] [--log FILE] [--learn]

It exits with 1 if any gives other results, or fails without saying that it is unsupported. With
--learn it ignores the package's table, and logs what `publish_sweep` needs to write a new one.
"""

import argparse
import contextlib
import copy
import gc
import json
import os
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy
import torch
import transformers
from drop_ins import sweep_traits, tiny_models
from drop_ins.agreement import watching_kernels
from drop_ins.sweep_cases import PACKED, cases_for

import fasterattn
from fasterattn.testing._rule import deviation

MATCHES, OWN_ATTENTION, NO_ATTENTION = "matches", "own attention, warns", "untouched"
MATCHES_SDPA, MATCHES_UNPACKED = "matches SDPA, not eager", "matches, refuses packing"
REFUSED, UNBUILT, WRONG, CRASHED = "refused", "does not build small", "WRONG", "CRASHED"
# The rule's factor of 2 is for one operation. Through a whole random network, two equally good
# roundings drift further apart; a misread mask is still a thousand times past this.
_FACTOR = 8
_REFUSES = "; refuses "  # in a detail, after the cases that matched


@torch.no_grad()
def check(model_type, learn=False):
    """The outcome for one architecture, what it rests on, why any case was dropped, and what was
    learned."""
    fasterattn.huggingface.register()
    outcome, detail, dropped, learned = _check_against("eager", model_type, learn)
    # For a few, transformers' own two implementations disagree. SDPA is the one that users get,
    # but it has no weights to judge ours by.
    needs_eager_masks = learned and learned["gave up"]
    is_wrong = outcome == WRONG and not _failed_case(outcome, detail).startswith("weights")
    if is_wrong or needs_eager_masks:
        second, second_detail, also_dropped, relearned = _check_against("sdpa", model_type, learn)
        if second in (MATCHES, MATCHES_UNPACKED):
            return MATCHES_SDPA, detail, dropped | also_dropped, relearned
        detail += f"; against SDPA: {second_detail}"
    return outcome, detail, dropped, learned


def _check_against(attention, model_type, learn):
    try:
        recipe, own, expected, dropped = _baseline(model_type, attention)
    except Exception as error:
        return UNBUILT, brief(error), {}, None

    def judge():
        outcome, detail = _judge_both_ways(model_type, recipe, own, expected)
        has_packed = f", {PACKED}" in detail.partition(_REFUSES)[0]
        return (outcome, detail), _failed_case(outcome, detail), has_packed

    verdict, learned = (
        sweep_traits.learn(own, judge, attention == "sdpa") if learn else (judge()[0], None)
    )
    return *verdict, dropped, learned


def _failed_case(outcome, detail):
    return detail.removeprefix("by convert: ") if outcome in (WRONG, CRASHED) else ""


def _judge_both_ways(model_type, recipe, own, expected):
    """By name, and through `convert`."""

    def converted():
        return fasterattn.convert(copy.deepcopy(own))

    outcome, detail = _judge(
        lambda: tiny_models.build(model_type, "fasterattn", dropout=False, **recipe), expected
    )
    if outcome in (WRONG, CRASHED):
        return outcome, detail
    second, second_detail = _judge(converted, expected)
    has_run = {outcome, second} & {MATCHES, MATCHES_UNPACKED}
    if has_run and outcome == REFUSED and detail.startswith("KeyError"):
        return second, f"only by convert: {second_detail}"  # a part has a table of known names
    if second in (WRONG, CRASHED) or (has_run and outcome != second):
        return WRONG if second == WRONG else CRASHED, f"by convert: {second_detail}"
    return outcome, detail


def _baseline(model_type, attention):
    """A recipe that works, its model, each case with its float32 and float64 results, and the
    error of each case that transformers itself cannot run."""
    failures = []
    for recipe in tiny_models.attempts(model_type):
        try:
            own = tiny_models.build(model_type, attention, dropout=False, **recipe)
            cases = cases_for(own)
            if not run(next(iter(cases.values())).run, own).isfinite().all():
                raise ValueError("its own attention gives NaN")
            layer_types = getattr(own.config.get_text_config(), "layer_types", None) or []
            if "mamba" not in model_type and set(layer_types) in ({"linear_attention"}, {"conv"}):
                raise ValueError("no layer has attention")
            break
        except Exception as error:
            failures.append(error)
    else:
        raise failures[0]
    # SDPA gives no weights, so those are always eager attention's.
    cases = {name: x for name, x in cases.items() if attention == "eager" or "weights" not in name}
    wide, expected, dropped = copy.deepcopy(own).double(), {}, {}
    for name, case in cases.items():
        reference = case.reference or case.run
        try:
            plain = run(reference, own)
            if not plain.isfinite().all():
                raise ValueError("its own attention gives NaN")
            if case.reference is not None:
                _run_unless_refused(case.run, own)
            expected[name] = case.run, plain, _exact(reference, wide, own, plain)
        except Exception as error:
            dropped[name] = brief(error)
    return recipe, own, expected, dropped


def _exact(case, wide, own, plain):
    """The float64 result; or, where there is none, one that shows the size of rounding errors."""
    with contextlib.suppress(Exception):
        exact = run(case, wide)
        if (exact - plain).abs().max() < 1e-3 * plain.abs().max():  # or it took other decisions
            return exact
    nudged = copy.deepcopy(own)
    for parameter in nudged.parameters():
        parameter.mul_(1 + torch.finfo(torch.float32).eps * torch.randn_like(parameter).sign())
    return run(case, nudged)


def _judge(make_model, expected):
    with watching_kernels() as kernel_ran, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = make_model()
        except Exception as error:
            return REFUSED, brief(error)
        matched, refusals = [], []
        for name, (case, plain, exact) in expected.items():
            is_packed = name.startswith(PACKED)
            if is_packed and not kernel_ran():  # transformers' own attention ignores the offsets
                continue
            try:
                result = run(case, model)
            except Exception as error:
                if is_packed and _is_refusal(error):
                    refusals.append(f"{name}: {brief(error)}")
                    # Its recurrent layers would pack with a kernel that is not installed.
                    matched += [] if "fasterattn" in str(error) else [f"{name}, but for a kernel"]
                    continue
                return REFUSED if _is_refusal(error) else CRASHED, f"{name}: {brief(error)}"
            if result.shape != plain.shape:
                return WRONG, f"{name}: shape {list(result.shape)}, not {list(plain.shape)}"
            found = deviation(name, result, plain, exact, _FACTOR)
            if not (found.passes or ("gradients" in name and _is_exact(case, model, exact))):
                return WRONG, f"{name}: {found}"
            matched.append(name)
    if refusals:
        return MATCHES_UNPACKED, f"{', '.join(matched)}{_REFUSES}{len(refusals)}: {refusals[0]}"
    if kernel_ran():
        return MATCHES, ", ".join(matched)
    warned = any("fasterattn" in str(warning.message) for warning in caught)
    return OWN_ATTENTION if warned else NO_ATTENTION, ", ".join(matched)


def _is_exact(case, model, exact):
    """A near tie in a max pool sends a gradient another way, so float32 may settle nothing."""
    wide = run(case, copy.deepcopy(model).double())
    return (wide - exact).abs().max() <= 1e-10 * exact.abs().max()


def _run_unless_refused(case, model):
    try:
        run(case, model)
    except ValueError as error:
        if not _is_refusal(error):
            raise


def _is_refusal(error):
    """Ours, or that of a recurrent layer whose own kernel is not installed."""
    phrases = "fasterattn cannot", "can't keep packed sequences apart"
    return isinstance(error, ValueError) and any(phrase in str(error) for phrase in phrases)


def run(case, model):
    torch.manual_seed(0)  # some models draw random masks even in eval
    numpy.random.seed(0)  # and sound models draw theirs from here
    return case(model)


def brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model_types", nargs="*", default=tiny_models.MODEL_TYPES)
    parser.add_argument("--log", type=Path, default=os.devnull, help="append to it; resume from it")
    parser.add_argument("--learn", action="store_true", help="try for each architecture's traits")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")

    by_outcome, dropped_cases = defaultdict(list), []
    with arguments.log.open("a+", buffering=1) as log:
        log.seek(0)
        done = {model_type: result for model_type, *result in map(json.loads, log)}
        for model_type in arguments.model_types:
            if model_type not in done:
                # Some default configs would fetch a backbone.
                with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
                    outcome, detail, *_ = done[model_type] = check(model_type, arguments.learn)
                gc.collect()
                gc.freeze()  # or each full collection would walk all of transformers again
                print(json.dumps([model_type, *done[model_type]]), file=log)
                print(f"{model_type:32}{outcome:25}{detail}", file=sys.stderr)
            outcome, _, dropped, _ = done[model_type]
            by_outcome[outcome].append(model_type)
            dropped_cases += [f"{model_type}, {name}: {why}" for name, why in dropped.items()]
    print(f"transformers {transformers.__version__}")
    for outcome, model_types in sorted(by_outcome.items()):
        print(f"\n{outcome} ({len(model_types)}): {', '.join(model_types)}")
    print(f"\ncases dropped, as transformers cannot run them itself ({len(dropped_cases)}):")
    print(*dropped_cases, sep="\n")
    return WRONG in by_outcome or CRASHED in by_outcome


if __name__ == "__main__":
    sys.exit(main())
