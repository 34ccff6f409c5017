"""torch's private names stay in one module, and fasterattn works without them."""

import ast
from pathlib import Path

import pytest
from support.processes import output_of

import fasterattn
from fasterattn._core import torch_internals

PACKAGE = Path(fasterattn.__file__).parent
SOURCES = sorted({*PACKAGE.rglob("*.py"), *(PACKAGE / "kernels").glob("*.py")})
OF_NAMED_TUPLES = {"_replace", "_make", "_fields", "_asdict"}
OF_TRANSFORMERS = ("_attn_implementation", "_supports_")


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_this_torch_has_them_all():
    assert torch_internals.MISSING == []


def test_no_other_module_uses_a_private_name_that_is_not_ours():
    nodes = {path: [*ast.walk(ast.parse(path.read_text()))] for path in SOURCES}
    del nodes[Path(torch_internals.__file__)]
    ours = {path.stem for path in SOURCES} | OF_NAMED_TUPLES
    for node in (node for some in nodes.values() for node in some):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            ours.add(getattr(node, "id", getattr(node, "attr", "")))

    def names(node):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
            return [
                part for path in paths if "torch" in path.split(".") for part in path.split(".")
            ]
        is_foreign = isinstance(node, ast.Attribute) and node.attr not in ours
        return [node.attr] if is_foreign and not node.attr.startswith(OF_TRANSFORMERS) else []

    found = [
        (path.name, name)
        for path, some in nodes.items()
        for node in some
        for name in names(node)
        if is_private(name)
    ]
    assert found == []


@pytest.mark.parametrize(
    "hidden",
    [
        ["torch.autograd.function:_SingleLevelFunction", "torch._C:_len_torch_dispatch_stack"],
        ["torch._C:_is_any_autocast_enabled", "torch:_assert_async"],
    ],
    ids=["dispatch", "others"],
)
def test_calls_take_the_public_route_without(hidden):
    """torch itself needs the names, so they are gone only while fasterattn looks for them."""
    printed = output_of(f"""
        import pkgutil, pytest, torch
        with pytest.MonkeyPatch.context() as patches:
            for name in {hidden}:
                module, _, attribute = name.partition(":")
                patches.delattr(pkgutil.resolve_name(module), attribute)
            import fasterattn
        from fasterattn._core import torch_internals
        assert set(torch_internals.MISSING) == set({hidden})

        query, key, value, bias = torch.randn(4, 1, 2, 8, 8)

        def loss(query, bias, backend):
            options = dict(bias=bias, causal=True, backend=backend)
            output, lse = fasterattn.attention(query, key, value, **options, return_lse=True)
            return (output @ fasterattn.attention_weights(query, key, **options)).sum() + lse.sum()

        def through_autograd(function):
            def gradients(backend):
                leaves = [x.clone().requires_grad_() for x in (query, bias)]
                return torch.autograd.grad(function(*leaves, backend), leaves)
            return gradients

        def autocast(backend):
            with torch.autocast("cpu"):
                return fasterattn.attention(query, key, value, backend=backend).dtype.itemsize

        inference = torch.compile(fasterattn.attention, fullgraph=True, backend="aot_eager")
        mapped = torch.vmap(torch.func.grad(loss), (0, None, None))
        for run in (
            lambda backend: fasterattn.attention(query, key, value, backend=backend),
            lambda backend: inference(query, key, value, backend=backend),
            lambda backend: mapped(torch.stack([query, key]), bias, backend),
            through_autograd(loss),
            through_autograd(torch.compile(loss, fullgraph=True, backend="aot_eager")),
            through_autograd(lambda *given: torch.func.grad(loss)(*given).mean()),
            autocast,
        ):
            torch.testing.assert_close(run("cpu"), run("reference"))

        def tangent(backend):
            return torch.func.jvp(lambda x: loss(x, bias, backend), (query,), (key,))

        if torch_internals.HAS_DISPATCH_INTERNALS:
            torch.testing.assert_close(tangent("cpu"), tangent("reference"))
        else:
            with pytest.raises(NotImplementedError, match="forward-mode"):
                tangent("cpu")
        with pytest.raises(RuntimeError, match="no"):
            torch_internals.assert_on_device(torch.tensor(False), "no")
        print("done")
    """)
    assert printed == "done"
