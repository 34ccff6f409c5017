"""An option cannot be forgotten by the code that treats all options alike."""

import inspect

import pytest
import torch
from support.inputs import operands

import fasterattn
from fasterattn._core.problem import FIELD_TYPES, ROLES, Problem, Role, fields_with
from fasterattn._functional import routes
from fasterattn._functional.attention import AttentionOptions
from fasterattn._functional.normalise import describe
from fasterattn._functional.row_selection import select_rows
from fasterattn._operators import short_cut


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}


@pytest.mark.parametrize("name", Problem._fields)
def test_every_field_has_a_role_that_suits_its_type(name):
    assert isinstance(ROLES[name], Role) and ROLES[name]
    if ROLES[name] & (Role.FULL_BATCH | Role.BROADCAST_BATCH | Role.DIFFERENTIABLE):
        assert FIELD_TYPES[name] in (torch.Tensor, torch.Tensor | None)


def test_every_differentiable_field_gets_a_gradient():
    given = dict(zip(("query", "key", "value"), operands(5), strict=True))
    given |= {"bias": torch.randn(5, 5), "sinks": torch.randn(2)}
    for name in fields_with(Role.DIFFERENTIABLE):
        leaf = given[name].clone().requires_grad_()
        output = fasterattn.attention(**given | {name: leaf})
        assert torch.autograd.grad(output.square().sum(), leaf)[0].any()


@pytest.mark.parametrize("name", keywords(fasterattn.attention))
def test_no_keyword_is_ignored(name):
    """On arguments that would otherwise take the short cut."""
    inputs = operands(5)
    assert short_cut.attention(*inputs, None, None, False, None, None, "highest").any()
    with pytest.raises((TypeError, ValueError), match=name):
        fasterattn.attention(*inputs, **{name: "nonsense"})


@pytest.mark.parametrize("function", [fasterattn.attention_weights, fasterattn.varlen_attention])
def test_every_keyword_reaches_the_problem(function, monkeypatch):
    seen = []
    monkeypatch.setattr(
        routes, "run", lambda *given: seen.append(given[-1]) or [torch.ones(1, 1, 1)]
    )
    count = len(inspect.signature(function).parameters) - len(keywords(function))
    marks = {name: object() for name in keywords(function).keys() - {"backend", "return_lse"}}
    function(*[torch.ones(1, 1, 1)] * count, **marks)
    [options] = seen
    passed = options | (options["packing"]._asdict() if "packing" in options else {})
    assert marks.items() <= passed.items()
    assert options.keys() <= keywords(describe).keys()


def test_rows_refuse_a_positional_field_that_they_do_not_express():
    starts = torch.tensor([0, 5])
    problem = describe(*operands(5))._replace(query_starts=starts, key_starts=starts)
    with pytest.raises(NotImplementedError, match="rows cannot be combined"):
        select_rows(problem, [0])


def test_an_editor_sees_the_keywords_of_attention():
    expected = {name: each.annotation for name, each in keywords(fasterattn.attention).items()}
    del expected["return_lse"]
    assert AttentionOptions.__annotations__ == expected


@pytest.mark.parametrize(
    "public",
    [fasterattn.nn.MultiheadAttention]
    + [
        x
        for name in fasterattn.layers.__all__
        if inspect.isclass(x := getattr(fasterattn.layers, name))
    ],
)
def test_a_public_class_documents_its_arguments(public):
    assert [
        name for name in inspect.signature(public).parameters if f" {name}: " not in public.__doc__
    ] == []
