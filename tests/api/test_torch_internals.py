"""torch's private names stay in one module, and a torch without one is refused."""

import ast
import re
from pathlib import Path

from support.processes import output_of

import fasterattn
from fasterattn._core import torch_internals

PACKAGE = Path(fasterattn.__file__).parent
SOURCES = sorted({*PACKAGE.rglob("*.py"), *(PACKAGE / "kernels").glob("*.py")})
OF_NAMED_TUPLES = {"_replace", "_make", "_fields", "_asdict", "_field_defaults"}
OF_TRANSFORMERS = ("_attn_implementation", "_supports_")


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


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


def test_a_torch_that_lacks_one_is_refused():
    printed = output_of("""
        import torch
        del torch._C._is_fwd_grad_enabled
        try:
            import fasterattn
        except ImportError as error:
            print(error)
    """)
    assert printed.startswith("fasterattn needs torch._C._is_fwd_grad_enabled, which torch 2.")


def test_no_bytecode_is_inspected():
    pattern = re.compile(r"__code__|__closure__|__globals__|\bco_[a-z]+\b|\bimport dis\b")
    assert [path.name for path in SOURCES if pattern.search(path.read_text())] == []
