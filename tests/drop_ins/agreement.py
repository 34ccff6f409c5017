"""The tolerance rule, applied to a drop-in and the code that it replaces."""

import contextlib
import copy
from unittest import mock

import torch

from fasterattn.backends import cpu
from fasterattn.testing._rule import deviation


def assert_agrees(ours, theirs, *arguments, **keywords):
    """Compares the results of two callables, and the gradients of their inputs and parameters.

    `theirs` runs twice: as it is, to show what error is normal, and in float64, as the truth.
    """
    mine = _results(ours, arguments, keywords, wide=False)
    plain = _results(theirs, arguments, keywords, wide=False)
    exact = _results(theirs, arguments, keywords, wide=True)
    assert {name: x.dtype for name, x in mine.items()} == {n: x.dtype for n, x in plain.items()}
    found = [
        deviation(name, mine[name], plain[name], exact[name], 3 if "gradient" in name else 2)
        for name in mine
    ]
    assert all(each.passes for each in found), found


def called(kernel_calls):
    return [name for name, _ in kernel_calls]


@contextlib.contextmanager
def watching_kernels():
    """For scripts, which have no fixtures: yields a function that says whether a kernel has run."""
    entries = [name for name in vars(cpu) if name.startswith(("forward", "weights"))]
    spies = {name: mock.Mock(wraps=getattr(cpu, name)) for name in entries}
    with mock.patch.multiple(cpu, **spies):
        yield lambda: any(spy.called for spy in spies.values())


def _results(function, arguments, keywords, wide):
    leaves = {}  # by identity, so that an input given twice stays one tensor

    def prepare(x):
        if type(x) is not torch.Tensor or not x.is_floating_point():
            return x
        if id(x) not in leaves:
            leaves[id(x)] = (x.double() if wide else x).detach().requires_grad_(x.requires_grad)
        return leaves[id(x)]

    is_module = isinstance(function, torch.nn.Module)
    if is_module and wide:
        function = copy.deepcopy(function).double()
    outputs = function(*map(prepare, arguments), **{k: prepare(x) for k, x in keywords.items()})
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = {f"result {n}": output for n, output in enumerate(outputs) if output is not None}

    differentiable = [output for output in results.values() if output.requires_grad]
    if not differentiable:
        return results
    inputs = [x for x in leaves.values() if x.requires_grad]
    parameters = [p for _, p in sorted(function.named_parameters())] if is_module else []
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in differentiable]
    grads = torch.autograd.grad(differentiable, inputs + parameters, seeds, materialize_grads=True)
    results |= {f"input {n} gradient": grads[n] for n in range(len(inputs))}
    if parameters:
        # Together: alone, a key's bias has a gradient of 0, and so no scale to judge an error by.
        results["parameter gradients"] = torch.cat([g.flatten() for g in grads[len(inputs) :]])
    return results
