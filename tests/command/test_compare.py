import codecs
import math

import pytest
import torch
import transformers
from drop_ins import hub, tiny_models
from support.comparing import WORDS, report, run, saved

from fasterattn._bench.errors import CommandError
from fasterattn._bench.models.report import Report, Result
from fasterattn._core.extension import extension
from fasterattn.cli.compare import read_text
from fasterattn.cli.compare.table import print_report

TEXT = "Café on the river.\n\nIt rose — over the post."


def text_file(folder, content):
    path = folder / "text.txt"
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    "model_type, kind", [("bert", "encoder"), ("llama", "decoder"), ("t5", "encoder-decoder")]
)
def test_each_kind_of_model(model_type, kind, tmp_path, capsys, kernel_calls):
    folder = saved(tmp_path, tiny_models.build(model_type, "eager"))
    found = report(capsys, folder, "--top-k", "2,1000")
    own, dense, narrow, wide = found["results"]
    assert (found["format_version"], found["kind"], found["tokens"]) == (1, kind, 40)
    assert [row["top_k"] for row in found["results"]] == [None, None, 2, 1000]
    assert {problem.top_k for _, problem in kernel_calls} == {None, 2, 1000}
    assert narrow["error"] > 1000 * max(dense["error"], wide["error"])
    assert own["error"] == 0 and dense["agreement"] == 1
    assert abs(math.log(dense["perplexity"] / own["perplexity"])) < narrow["error"] / 100


@pytest.mark.skipif(extension.instruction_set() == "portable", reason="it stays exact")
@pytest.mark.parametrize("has_head", [True, False])
def test_each_precision_comes_with_its_quality(has_head, tmp_path, capsys, kernel_calls):
    config = transformers.GPT2Config(
        vocab_size=10, n_positions=400, n_embd=32, n_layer=1, n_head=2, initializer_range=0.1
    )
    model = (transformers.GPT2LMHeadModel if has_head else transformers.GPT2Model)(config)
    flags = saved(tmp_path, model, 400), "--precision", "low, high", "--top-k", "2"
    rows = report(capsys, *flags)["results"][1:]
    assert [row["precision"] for row in rows] == ["highest", "high", "low", "highest"]
    assert {problem.precision for _, problem in kernel_calls} == {None, "high", "low"}
    exact, _, low, sparse = (row["kl_divergence" if has_head else "error"] for row in rows)
    assert 0 <= exact < low < sparse
    assert (rows[3]["least_cosine"] is None) if has_head else rows[3]["least_cosine"] < 0.999
    assert run(*flags) == 0
    output = capsys.readouterr().out
    assert "fasterattn low" in output and ("KL divergence" if has_head else "cosine") in output


def test_a_precision_that_cannot_apply_is_refused(capsys):
    with pytest.raises(CommandError, match="always exact"):
        run("any", "--precision", "low", "--mode", "train")
    with pytest.raises(SystemExit):
        run("any", "--precision", "medium")
    assert "expected high, low or high,low" in capsys.readouterr().err


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_the_model_runs_on_the_chosen_device(device, tmp_path, capsys):
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    found = report(capsys, saved(tmp_path, tiny_models.build("gpt2", "eager")), "--device", device)
    assert (found["device"], found["results"][1]["agreement"]) == (device, 1)


def test_perplexity_is_the_models_own_loss(tmp_path, capsys):
    model = tiny_models.build("gpt2", "eager")
    path = text_file(tmp_path, " ".join(WORDS).encode())
    ids = torch.tensor([[2, 5, 6, 7, 8, 9, 1]])
    perplexity = report(capsys, saved(tmp_path, model), "--text", path)["results"][0]["perplexity"]
    torch.testing.assert_close(torch.tensor(perplexity), model(ids, labels=ids).loss.exp())


def test_the_table_says_that_the_text_was_cut(tmp_path, capsys):
    headless = tiny_models.build("roberta", "eager", max_position_embeddings=22, pad_token_id=1)
    path = text_file(tmp_path, b"the river " * 50)
    assert run(saved(tmp_path, headless.roberta), "--text", path, "--top-k", "4") == 0
    output = capsys.readouterr().out
    assert "has 102 tokens and was cut to 20" in output
    assert "fasterattn k=4" in output and "hidden state" in output and "erplexity" not in output


def test_top_k_stands_beside_our_own_dense_time(capsys):
    times = [("own (sdpa)", None, 8.0), ("fasterattn", None, 3.0), ("fasterattn", 1024, 2.0)]
    results = [Result(*row, 0.0, 1.0, 9.0, speedup=8.0 / row[2]) for row in times]
    print_report(Report("m", "decoder", "cpu", 9, 9, "logit", 1.0, "", results))
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if " ms " in line]
    assert rows[1][:5] == ["fasterattn", "3,000.0", "ms", "2.67x", "-"]
    assert rows[2][:6] == ["fasterattn", "k=1024", "2,000.0", "ms", "4.00x", "1.50x"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_is_read_however_it_was_saved(encoding, line_end, tmp_path):
    content = (TEXT + "\n").replace("\n", line_end).encode(encoding)
    assert read_text(text_file(tmp_path, content)) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "“Thirty years,” she said.",
        "Zażółć gęślą jaźń. Привет, как дела?",
        "一つ目の文です。 It has two scripts.",
        "The log shows \x1b[31mred\x1b[0m where the river rose.",
        "# coding: latin-1\nThe café is shut.",
    ],
    ids=["quoted", "slavic", "japanese", "colours", "declaration"],
)
def test_what_a_text_says_does_not_change_how_it_is_read(text, encoding, tmp_path):
    assert read_text(text_file(tmp_path, text.encode(encoding))) == text


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (b"one\ntwo\ncaf\xe9", "byte 0xe9 in position 11"),
        (TEXT.encode("cp1252"), "byte 0xe9.*save it as UTF-8"),
        ("日本語の文です。".encode("shift_jis"), "cannot be read as text"),
        (TEXT.encode("utf-16")[:-1], "utf-16.*truncated"),
        ("一つ目 or two".encode("utf-16-le"), "save it as UTF-8"),
        ("plain".encode("utf-16-be"), "unmarked UTF-16"),
        (b"PK\x03\x04\x00\x00\x00\x00", "binary data"),
    ],
)
def test_bad_text_gets_one_line(content, message, tmp_path):
    with pytest.raises(CommandError, match=rf"^\S*text.txt .*{message}.*\Z"):
        run("never-loaded", "--text", text_file(tmp_path, content))


def test_bad_models_get_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    tiny_models.build("gpt2", "eager").save_pretrained(tmp_path / "no-tokenizer")
    tiny_models.build("gpt2", "eager").config.save_pretrained(tmp_path / "no-weights")
    for model, message in [
        ("nobody/nothing", "cannot find the model nobody/nothing"),
        (tmp_path / "missing", "cannot find the model"),
        (tmp_path, "config.json"),
        (tmp_path / "no-tokenizer", "has no tokenizer files"),
        (tmp_path / "no-weights", "cannot load"),
        (saved(tmp_path / "bloom", tiny_models.build("bloom", "eager")), "bloom does not call"),
    ]:
        with pytest.raises(CommandError, match=rf"^.*{message}.*\Z"):
            run(model)
    with pytest.raises(CommandError, match=r"cannot read .*: No such file"):
        run("never-loaded", "--text", tmp_path / "missing.txt")


@pytest.mark.parametrize("top_k", ["0", "16,", "1.5", "-3"])
def test_top_k_must_be_positive_whole_numbers(top_k, capsys):
    with pytest.raises(SystemExit):
        run("never-loaded", f"--top-k={top_k}")
    assert "--top-k: expected a positive whole number" in capsys.readouterr().err


@pytest.mark.download
def test_distilgpt2_runs_1024_tokens(capsys, kernel_calls):
    hub.require("distilbert/distilgpt2")
    own, dense, sparse = report(capsys, "distilbert/distilgpt2", "--top-k", "64")["results"]
    assert {problem.query.shape[2] for _, problem in kernel_calls} == {1024}
    assert dense["agreement"] == 1 and sparse["error"] > 1000 * dense["error"]
    assert own["perplexity"] < sparse["perplexity"] < 2 * own["perplexity"]


@pytest.mark.parametrize(
    ("kind", "settings", "figures"),
    [
        ("BertForSequenceClassification", {"num_labels": 3}, {"agreement", "kl_divergence"}),
        ("BertForTokenClassification", {"num_labels": 3}, {"agreement", "kl_divergence"}),
        ("BertForQuestionAnswering", {}, {"agreement", "kl_divergence"}),
        ("BertForMaskedLM", {}, {"agreement", "kl_divergence", "perplexity"}),
        ("BertModel", {}, {"least_cosine"}),
        ("BertForSequenceClassification", {"num_labels": 1}, set()),
        ("BertForTokenClassification", {"num_labels": 1}, set()),
        ("BertForSequenceClassification", {"problem_type": "regression"}, set()),
        ("BertForSequenceClassification", {"problem_type": "multi_label_classification"}, set()),
        ("ElectraForPreTraining", {}, set()),  # a score for each token
        ("BertForPreTraining", {}, set()),
    ],
)
def test_a_quality_figure_suits_the_head(kind, settings, figures, tmp_path, capsys):
    model_class = getattr(transformers, kind)
    config = model_class.config_class(
        vocab_size=10, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
        num_attention_heads=2, initializer_range=0.5, **settings,
    )  # fmt: skip
    found = report(capsys, saved(tmp_path, model_class(config)), "--top-k=1")
    sparse = found["results"][-1]
    names = "agreement", "kl_divergence", "perplexity", "least_cosine"
    assert {name for name in names if sparse[name] is not None} == figures
    assert (found["choices"] is not None) == ("agreement" in figures)
    assert sparse["error"] > 1e-3 * found["largest"]


def test_an_embedding_model_that_names_its_pretraining_class(tmp_path, capsys):
    config = transformers.MPNetConfig(
        vocab_size=10, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
        num_attention_heads=2,
    )  # fmt: skip
    saved(tmp_path, transformers.MPNetModel(config))
    config.architectures = ["MPNetForMaskedLM"]
    config.save_pretrained(tmp_path)
    found = report(capsys, tmp_path)
    assert (found["compared"], found["results"][1]["perplexity"]) == ("hidden state", None)
