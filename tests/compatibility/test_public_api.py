"""Outside code is written against these names, signatures and flags. Add to them; never change."""

import inspect
import operator
from pathlib import Path

import pytest

import fasterattn
from fasterattn.cli import main

LINES = (Path(__file__).parents[1] / "data/public-api.txt").read_text().splitlines()
PINNED = {line.partition("(")[0]: line for line in LINES}
MODULES = ["layers", "nn", "flash_attn", "huggingface", "distributed", "plot", "testing"]


@pytest.mark.parametrize("name", PINNED)
def test_signature(name):
    signature = inspect.signature(operator.attrgetter(name)(fasterattn))
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    assert f"{name}{inspect.Signature(bare)}" == PINNED[name]


def test_every_public_name_is_pinned():
    names = {*fasterattn.__all__} - {"SparseMask", *MODULES}
    for module in MODULES:
        names |= {f"{module}.{name}" for name in getattr(fasterattn, module).__all__}
    assert names <= PINNED.keys()


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("info", "--json"),
        ("check", "--function --device --dtype --json"),
        ("bench", "--quick --suite --only --seconds --json --device --baseline --best-mkl"),
        ("bench", "--shape --keys --key-heads --dtype --causal --window --top-k --backward"),
        ("compare", "--text --top-k --max-tokens --repeats --json --device --dtype --batch"),
        ("compare", "--mode --new-tokens --image-size --audio-seconds --precision --unpad"),
    ],
)
def test_flags(command, flags, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(flags.split()) <= set(capsys.readouterr().out.split())
