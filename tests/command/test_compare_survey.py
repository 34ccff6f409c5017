"""`fasterattn compare MODEL` with no flags, and the code that it ends with."""

import json

import pytest
import torch
from drop_ins import tiny_models
from support.comparing import run, saved

from fasterattn._bench.models.report import Report, Result
from fasterattn.cli.compare import advice


def tried(report):
    return [(row["precision"], row["unpad"], row["cache"]) for row in report["results"][1:]]


PLAIN = "highest", False, None


@pytest.mark.parametrize(
    ("model_type", "modes"),
    [("llama", ["forward", "generate"]), ("bert", ["forward"]), ("t5", []), ("vit", [])],
)
def test_it_tries_what_applies(model_type, modes, tmp_path, capsys):
    folder = saved(tmp_path, tiny_models.build(model_type, "eager", pad_token_id=0))
    assert run(folder, "--json", "--device=cpu", mode=()) == 0
    found = json.loads(capsys.readouterr().out)
    assert tried(found) == [PLAIN, ("high", False, None), ("low", False, None)]
    assert [other["mode"] for other in found["others"]] == modes
    expected = (
        [PLAIN, ("highest", True, None)],
        [PLAIN, *(("highest", False, name) for name in ("float32", "bfloat16", "int8"))],
    )
    assert [*map(tried, found["others"])] == [*expected[: len(modes)]]
    assert ("unpad=True was not tried" in " ".join(found["notes"])) == (model_type == "t5")
    assert found["code"] is None  # one round shows no noise


def row(seconds, error=0.0, **fields):
    top_k = fields.pop("top_k", None)
    return Result("", top_k, seconds, error, 0.9, None, (seconds,) * 3, 1 / seconds, **fields)


def report(dense, *others, **fields):
    rows = [row(1), dense, *others]
    return Report("m", "decoder", "cpu", 9, 9, "logit", 10.0, "", rows, choices=10, **fields)


@pytest.mark.filterwarnings("error::FutureWarning")
def test_the_code_runs_and_leaves_approximations_to_the_user(kernel_calls):
    code = advice.code([
        report(row(1), row(0.8, 0.1, precision="high"), row(0.99, 0.1, precision="low")),
        report(row(1), row(0.4, unpad=True)),
        report(row(1), row(0.7, cache="float32"), row(0.69, 0.1, cache="bfloat16"),
               row(0.5, 0.1, cache="int8"), new_tokens=32),
    ])  # fmt: skip
    assert "low" not in code and "bfloat16" not in code
    assert "1.25x" in code and "2.50x" in code and code.count("1 of 10 first choices") == 2
    inputs = {"input_ids": torch.arange(4, 12)[None], "max_new_tokens": 2}
    for text, forms in (
        (code, {(None, torch.float32)}),
        (code.replace("#   ", ""), {(None, torch.float32), ("high", torch.uint8)}),
    ):
        kernel_calls.clear()
        names = {"model": tiny_models.build("llama", "sdpa"), "inputs": inputs}
        exec(text, names)
        assert names["model"].config.fasterattn["unpad"] and names["output"].shape == (1, 10)
        assert {(x.precision, x.key.dtype) for _, x in kernel_calls} == forms


def test_an_approximation_alone_is_never_switched_on():
    code = advice.code([report(row(1), row(0.5, 0.1, precision="high"))])
    assert [line for line in code.splitlines() if line[:1] not in "#"] == ["import fasterattn"]
    assert "Nothing exact helps" in code and 'convert(model, precision="high")' in code


@pytest.mark.parametrize(
    ("reports", "ending"),
    [
        ([report(row(0.5))], "fasterattn.convert(model)"),
        ([report(row(0.98), row(1.0, precision="high"))], "leave it as it is."),
        ([report(row(0.7)._replace(round_seconds=(0.7, 0.7, 1.2)))], "on an idle machine."),
        ([report(row(0.5, gradient_error=1.0))], "by more than rounding."),
        ([report(row(0.5)), report(row(1), row(0.2, 3.0, unpad=True))], "by more than rounding."),
    ],
)
def test_how_the_output_ends(reports, ending, monkeypatch, capsys):
    monkeypatch.setattr("fasterattn._bench.models.loading.Checkpoint", lambda _: None)
    monkeypatch.setattr("fasterattn.cli.compare.survey.of_everything", lambda *_: reports)
    assert run("never-loaded", mode=()) == 0
    assert capsys.readouterr().out.endswith(ending + "\n")
