"""Attention and its derivatives on one block of rows, in PyTorch.

Unlike the reference, this spends no pass over the scores on what has no derivative. Tensors are in
the scores' dtype, and may have more axes before the batch.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fasterattn._core.problem import Problem
from fasterattn._operators.algebra import by_group, over_rows, sum_of, times, total_of
from fasterattn.backends import reference


class Variables(NamedTuple):
    """The differentiable fields of a `Problem`."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    sinks: Tensor | None


class Tangents(NamedTuple):
    """Those of `Variables`. None is zero."""

    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    bias: Tensor | None
    sinks: Tensor | None


class Constants(NamedTuple):
    """What no small change of the variables alters."""

    problem: Problem  # for its numbers
    added: Tensor | None  # to the scores: ALiBi, and -inf where a key is hidden or not kept
    dropout: Tensor | None  # multiplies the weights


def values(constants: Constants, at: Variables, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    """The output, and the lse if it is asked for."""
    weights, lse, sees_keys = _weights(
        constants, at, _scaled_product(constants.problem, at.query, at.key), with_lse
    )
    output = times(by_group(times(weights, constants.dropout), at.value), sees_keys)
    return output, lse if with_lse else None


def tangents(constants: Constants, at: Variables, along: Tangents) -> tuple[Tensor | None, ...]:
    """Those of the output and of the lse."""
    products = _scaled_product(constants.problem, at.query, at.key)
    of_scores = scores_tangent(constants.problem, at, along, products)
    weights, _, sees_keys = _weights(constants, at, products, with_lse=False)
    of_weights, of_lse = softmax_tangents(weights, of_scores, along.sinks)
    of_weights, weights = times(of_weights, constants.dropout), times(weights, constants.dropout)
    of_output = sum_of(by_group, (of_weights, at.value), (weights, along.value))
    of_lse = times(of_lse, sees_keys)
    return times(of_output, sees_keys), None if of_lse is None else of_lse.squeeze(-1)


def second_order(
    constants: Constants, at: Variables, output_grad: Tensor, along: Tangents, wanted: list[bool]
) -> list[Tensor | None]:
    """The tangents of the variables' gradients, and then that of the output.

    Autograd on `values` gives the same in about twice the time. It cannot follow this, which works
    in place, and which leaves out softcap and sinks.
    """
    problem, dropout, key_heads = constants.problem, constants.dropout, at.key.shape[-3]
    weights, _, sees_keys = _weights(
        constants, at, _scaled_product(problem, at.query, at.key), with_lse=False
    )
    weights = weights if sees_keys is None else weights.mul_(sees_keys)

    def centred(weighted: Tensor) -> Tensor:
        return weighted.addcmul_(weights, weighted.sum(-1, keepdim=True), value=-1)

    def weights_grad(value: Tensor) -> Tensor:
        return times(by_group(output_grad, value.mT), dropout)

    scores_grad = centred(weights_grad(at.value).mul_(weights))
    of_scores = scores_tangent(problem, at, along)
    of_scores = weights.new_zeros(()) if of_scores is None else of_scores
    of_weights = weights * of_scores
    of_lse = of_weights.sum(-1, keepdim=True)
    of_weights = times(of_weights.addcmul_(weights, of_lse, value=-1), dropout)
    of_scores_grad = (of_scores - of_lse) * scores_grad
    if along.value is not None:
        of_scores_grad.addcmul_(weights, weights_grad(along.value))
    centred(of_scores_grad)

    results: list[Tensor | None] = [None] * len(wanted)
    if wanted[0]:
        total = sum_of(by_group, (of_scores_grad, at.key), (scores_grad, along.key))
        results[0] = times(total, problem.score_scale)
    by_key = functools.partial(over_rows, key_heads=key_heads)
    if wanted[1]:
        total = sum_of(by_key, (of_scores_grad, at.query), (scores_grad, along.query))
        results[1] = times(total, problem.score_scale)
    if wanted[2]:
        results[2] = by_key(of_weights, output_grad)
    if wanted[3] and at.bias is not None:
        results[3] = of_scores_grad.sum_to_size(at.bias.shape)
    if wanted[5]:
        dropped = times(weights, dropout)
        results[5] = sum_of(by_group, (of_weights, at.value), (dropped, along.value))
    return results


def scores_tangent(
    problem: Problem, at: Variables, along: Tangents, products: Tensor | None = None
) -> Tensor | None:
    """`products` are the scaled dot products, if they are at hand."""
    product = functools.partial(_scaled_product, problem)
    tangent = sum_of(product, (along.query, at.key), (at.query, along.key))
    if tangent is not None and problem.softcap is not None:
        products = product(at.query, at.key) if products is None else products
        tangent = tangent * softcap_derivative(problem, products)
    return total_of(tangent, along.bias)


def softcap_derivative(problem: Problem, products: Tensor) -> Tensor:
    assert problem.softcap is not None
    return 1 - torch.tanh(products / problem.softcap).square()


def softmax_tangents(
    weights: Tensor, of_scores: Tensor | None, of_sinks: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Those of the weights, and of the lse as [..., L, 1]."""
    weighted = None if of_scores is None else weights * of_scores
    of_lse = None if weighted is None else weighted.sum(-1, keepdim=True)
    if of_sinks is not None:
        sinks_share = 1 - weights.sum(-1, keepdim=True)
        of_lse = total_of(of_lse, sinks_share * of_sinks[..., None, :, None, None])
    if of_lse is None:
        return None, None
    return weights * -of_lse if weighted is None else weighted.addcmul(weights, -of_lse), of_lse


def _scaled_product(problem: Problem, query: Tensor, key: Tensor) -> Tensor:
    return by_group(query * problem.score_scale, key.mT)


def _weights(
    constants: Constants, at: Variables, products: Tensor, with_lse: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The weights, the lse if it is needed, and which rows count. Overwrites `products`."""
    scores = reference.capped_and_biased(products, constants.problem, at.bias)
    if constants.added is not None:
        scores.detach().add_(constants.added)
    if with_lse or at.sinks is not None or scores.shape[-1] == 0:
        sinks = None if at.sinks is None else at.sinks[..., None, :]
        weights, lse = reference.softmax(scores, sinks)
        return weights, lse, lse[..., None] != -math.inf
    sees_keys = None
    if at.bias is not None or constants.added is not None:
        # A row that sees nothing attends to its first key instead, and its results are zeroed.
        sees_keys = scores.detach().amax(-1, keepdim=True) != -math.inf
        scores.detach()[..., :1].masked_fill_(~sees_keys, 0)
    return scores.softmax(-1), None, sees_keys
