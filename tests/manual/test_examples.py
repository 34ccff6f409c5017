import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from drop_ins import hub
from matplotlib import image, pyplot

import fasterattn

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, kernel_calls):
    """Runs an example as a script, in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(name):
        monkeypatch.setattr(sys, "argv", [name])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert kernel_calls
        return capsys.readouterr().out

    return run


def percentages(text):
    return [float(number) for number in re.findall(r"([\d.]+)%", text)]


def test_every_example_has_a_test():
    assert [p.name for p in EXAMPLES.glob("*.py") if f"test_{p.stem}" not in globals()] == []


@pytest.mark.download
def test_summarise(run):
    hub.require("google-t5/t5-small")
    own, ours = (line.partition(":")[2].strip() for line in run("summarise.py").splitlines())
    assert own == ours and "bridge" in ours


@pytest.mark.download
def test_named_entities(run):
    hub.require("dslim/bert-base-NER")
    found = re.findall(r"(\w+) +[\d.]+ +(.+)", run("named_entities.py"))
    assert found == [("PER", "Ada Lovelace"), ("ORG", "Royal Society"), ("LOC", "London")]


@pytest.mark.download
def test_plot_attention(run, tmp_path):
    hub.require("distilbert/distilgpt2")
    pyplot.switch_backend("agg")
    (tmp_path / "attention.png").write_text("someone's file")
    assert run("plot_attention.py") == "saved attention-2.png\n"
    pyplot.close("all")
    assert image.imread(tmp_path / "attention-2.png").std() > 0
    assert (tmp_path / "attention.png").read_text() == "someone's file"


@pytest.mark.download
def test_paged_generation(monkeypatch, capsys, kernel_calls):
    hub.require("HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.setattr(sys, "argv", ["paged_generation.py", "--new-tokens", "4"])
    names = runpy.run_path(str(EXAMPLES / "paged_generation.py"), run_name="__main__")
    assert "is -> ' Paris" in capsys.readouterr().out
    last = kernel_calls[-1][1]
    assert last.key.shape[2] == 16 and last.key_ranges[:, 1].unique().numel() == 3
    for prompt, tokens in zip(names["prompts"], torch.cat(names["generated"], 1), strict=True):
        with torch.no_grad():
            logits = names["model"](
                torch.cat([prompt[0], tokens[:-1]])[None], logits_to_keep=4
            ).logits
        assert torch.equal(logits[0].argmax(1), tokens)


@pytest.mark.slow
def test_train_encoder_decoder(run, kernel_calls):
    dense, sparse = percentages(run("train_encoder_decoder.py"))
    assert dense > 95 and sparse > 95
    assert {problem.top_k for _, problem in kernel_calls} == {None, 4}


@pytest.mark.slow
def test_long_range_recall(run, kernel_calls):
    plain, attentive, self_attention = percentages(run("long_range_recall.py").splitlines()[-1])
    assert plain < 50 and attentive > 95 and self_attention > 95
    assert {problem.query.shape[2] for _, problem in kernel_calls} == {1, 80}


@pytest.mark.slow
def test_sequence_parallel(tmp_path):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": str(Path(fasterattn.__file__).parents[2]),
    }
    command = [sys.executable, EXAMPLES / "sequence_parallel.py"]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=300)
    assert output.count("1024 of 2048 tokens, matching one process") == 2


@pytest.mark.download
def test_embed_texts(run, kernel_calls):
    hub.require("sentence-transformers/all-MiniLM-L6-v2")
    assert run("embed_texts.py").endswith("'The ferry is late.': 'Our boat has been delayed.'\n")
    assert {len(problem.query) for _, problem in kernel_calls} == {1}


def test_draft_tree(run):
    errors = [float(line.split()[-1]) for line in run("draft_tree.py").splitlines()]
    assert len(errors) == 2 and all(error < 1e-5 for error in errors)
