"""Files that earlier releases wrote still open, and give the results that they gave then."""

import io
import operator
import re
import zipfile
from pathlib import Path

import pytest
import torch
from support.processes import output_of

import fasterattn

RELEASE = Path(__file__).parents[1] / "data/release-0.1.0"
LATER = RELEASE.with_name("release-649de55")
MODELS = ["torch-nn", "nn", "encoder-layer", "decoder-layer", "huggingface"]
SCHEMAS = [
    torch._C.parse_schema(line)
    for folder in (RELEASE, LATER)
    for line in (folder / "schemas.txt").read_text().splitlines()
]
ABSOLUTE_PATH = re.compile(rb"(?<![\w.:/])/[\w.-]{2,}/[\w.-]{2,}|\b[A-Z]:\\+\w{2,}\\")


def load(name):
    return torch.load(RELEASE / name, weights_only=False)


def assert_same(ours, released):
    """But for rounding, which differs among instruction sets."""
    for now, then in zip(ours, released, strict=True):
        epsilons = 2 if then.dtype is torch.bfloat16 else 32
        allowed = epsilons * torch.finfo(then.dtype).eps * float(then.abs().max())
        torch.testing.assert_close(now, then, rtol=0, atol=allowed)


@pytest.mark.parametrize("top_k", [None, 3])
@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model(name, top_k, kernel_calls):
    saved = load(f"model-{name}{'-top-k' if top_k else ''}.pt")
    with torch.no_grad():
        output = saved["model"](**saved["call"])
    assert_same([output if isinstance(output, torch.Tensor) else output[0]], [saved["output"]])
    assert {problem.top_k for _, problem in kernel_calls} == {top_k}


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model_converts_again(name, kernel_calls):
    saved = load(f"model-{name}-top-k.pt")
    fasterattn.convert(saved["model"], top_k=2)(**saved["call"])
    assert {problem.top_k for _, problem in kernel_calls} == {2}


def test_a_pickled_huggingface_model_registers_itself_in_a_new_process():
    error = output_of(f"""
        import torch
        saved = torch.load({str(RELEASE / "model-huggingface-top-k.pt")!r}, weights_only=False)
        print((saved["model"](**saved["call"]).logits - saved["output"]).abs().max().item())
    """)
    assert float(error) < 1e-5


@pytest.fixture(scope="module")
def later_models():
    return torch.load(LATER / "models.pt", weights_only=False)


@pytest.mark.parametrize(
    "name, top_ks, earlier",
    [
        ("layers", [3, None, 2], "eager"),
        ("shared", [2, 2, 2, 5, 5, 5], "eager"),
        ("by-name", [None, 2, None], "fasterattn"),
        ("t5", [4, 2, 2], "sdpa"),
        ("torch-nn", [3], None),
    ],
)
@torch.no_grad()
def test_models_of_the_later_layout(name, top_ks, earlier, later_models, kernel_calls, tmp_path):
    models, call, outputs = later_models[name]
    assert_same([model(**call)[0] for model in models], outputs)
    assert [problem.top_k for _, problem in kernel_calls] == top_ks
    if earlier is None:
        assert fasterattn.revert(models[0]).use_nested_tensor
        return
    models[0].save_pretrained(tmp_path)
    again = type(models[0]).from_pretrained(tmp_path, attn_implementation="fasterattn")
    assert_same([again(**call)[0]], outputs[:1])
    assert fasterattn.revert(models[0]).config._attn_implementation == earlier


def test_a_program_of_the_later_layout_trains():
    program = torch.export.load(LATER / "program.pt2").module()
    outputs = program(), fasterattn.attention(*program.x, top_k=3)
    found, expected = ([x, *torch.autograd.grad(x.sum(), program.x)] for x in outputs)
    torch.testing.assert_close(found, expected)


def test_a_pickled_sparse_mask(kernel_calls):
    saved = load("sparse-mask.pt")
    rows, keys = torch.arange(200)[:, None], torch.arange(200)
    expected = ((rows - keys).abs() <= 70) | (rows == 3) | (keys == 3)
    assert isinstance(saved["mask"], fasterattn.SparseMask)
    assert torch.equal(saved["mask"].to_dense(), expected)
    assert_same([fasterattn.attention(*saved["inputs"], mask=saved["mask"])], [saved["output"]])
    assert [problem.tile_offsets is not None for _, problem in kernel_calls] == [True]


def test_a_pickled_sparse_mask_is_admitted_as_a_safe_global():
    with torch.serialization.safe_globals([fasterattn.SparseMask]):
        mask = torch.load(RELEASE / "sparse-mask.pt", weights_only=True)["mask"]
        torch.save(mask.to("cpu"), file := io.BytesIO())
        again = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert torch.equal(again.to_dense(), mask.to_dense())


def test_pickled_functions_and_classes_are_the_public_ones():
    saved = load("public-names.pt")
    assert len(saved) == 24
    assert saved == {name: operator.attrgetter(name)(fasterattn) for name in saved}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_exported_program(dtype, kernel_calls):
    program = torch.export.load(RELEASE / f"program-{dtype}.pt2").module()
    saved = load(f"program-{dtype}-results.pt")
    leaves = [x.clone().requires_grad_() for x in saved["inputs"]]
    for inputs in (saved["inputs"], leaves):
        torch.manual_seed(1)
        outputs = program(*inputs)
        assert_same(outputs, saved["outputs"])
    assert_same(torch.autograd.grad(outputs, leaves, saved["output_grads"]), saved["grads"])
    called = [name for name, _ in kernel_calls]
    assert [called.count(name) for name in ("forward", "weights", "backward")] == [8, 2, 4]


@pytest.mark.parametrize("released", SCHEMAS, ids=lambda schema: schema.name)
def test_an_operator_gains_arguments_only_last_and_with_defaults(released):
    current = getattr(torch.ops.fasterattn, released.name.partition("::")[2]).default._schema
    count = len(released.arguments)

    def described(arguments):
        return [(each.name, str(each.real_type), each.kwarg_only) for each in arguments]

    assert described(current.arguments[:count]) == described(released.arguments)
    assert described(current.returns) == described(released.returns)
    assert [each.name for each in current.arguments[count:] if not each.has_default_value()] == []


@pytest.mark.parametrize(
    "path", sorted([*RELEASE.glob("*.*"), *LATER.glob("*.*")]), ids=lambda path: path.name
)
def test_no_file_holds_an_absolute_path(path):
    assert ABSOLUTE_PATH.search(rb'"File \"/home/ada/model.py\", line 3"')
    assert [found for part in parts(path) for found in ABSOLUTE_PATH.findall(part)] == []


def parts(file):
    """The file's bytes, and those of every member of the archives within it."""
    content = file if isinstance(file, bytes) else file.read_bytes()
    yield content
    if content.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for name in archive.namelist():
                yield from parts(archive.read(name))
