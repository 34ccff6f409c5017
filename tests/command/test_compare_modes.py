"""`compare` with other modes, dtypes and batches, and on images and sound."""

import functools
import itertools
import json
import math

import pytest
import torch
import transformers
from drop_ins import tiny_models
from support.comparing import report, run, saved

from fasterattn._bench.errors import CommandError
from fasterattn._bench.harness import race
from fasterattn._bench.harness.timers import CPU
from fasterattn._bench.models import loading, scores

ON_CPU = "--device=cpu"  # where `kernel_calls` listens


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def folder_of(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        settings = {
            "vit": {"image_size": 32},
            "whisper": {"max_source_positions": 50, "max_target_positions": 20},
            "wav2vec2": {"conv_dim": [8] * 7, "layerdrop": 0.9},
            "resnet": {"hidden_sizes": [8, 8], "depths": [1, 1]},
        }
        model = tiny_models.build(model_type, "eager", **settings.get(model_type, {}))
        if model_type == "whisper":
            model.config.update({"is_encoder_decoder": True, "begin_suppress_tokens": None})
            model = transformers.WhisperForConditionalGeneration(model.config)
            transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
        elif model_type == "wav2vec2":
            transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
        elif model_type == "resnet":
            (folder / "preprocessor_config.json").write_text('{"size": 32}')
        return saved(folder, model)

    return folder_of


def queries(kernel_calls):
    return {problem.query.shape[2] for _, problem in kernel_calls}


def test_the_output_ends_with_the_figures_and_a_verdict(checkpoint, capsys, monkeypatch):
    times = iter([2.0, 1.0])
    monkeypatch.setattr(CPU, "sampler", lambda *_: itertools.repeat(next(times)).__next__)
    monkeypatch.setattr(race, "_LONG_CALL_SECONDS", math.inf)
    monkeypatch.setattr(CPU, "peak_bytes", lambda _: 77 * 2**20)
    monkeypatch.setattr("fasterattn._bench.models.comparison.attention_share", lambda *_: 0.75)
    assert run(checkpoint("gpt2"), "--repeats=2", ON_CPU) == 0
    output = capsys.readouterr().out
    assert output.count(" 77 ") == 2
    assert output.splitlines()[-4:] == [
        "Attention's share of the time: 75.0%",
        "Best gain that this allows: 4.00x",
        "Gain measured: 2.00x",
        "Verdict: yes, fasterattn makes this 2.00x as fast.",
    ]


def test_dtype_and_batch_reach_the_kernels(checkpoint, capsys, kernel_calls):
    plain = report(capsys, checkpoint("gpt2"), ON_CPU)
    assert (plain["dtype"], plain["batch"], plain["mode"]) == ("float32", 1, "forward")
    kernel_calls.clear()
    found = report(capsys, checkpoint("gpt2"), "--dtype=bfloat16", "--batch=3", ON_CPU)
    assert {(p.query.dtype, len(p.query)) for _, p in kernel_calls} == {(torch.bfloat16, 3)}
    assert (found["tokens"], found["verdict"]["outcome"]) == (plain["tokens"], "unknown")
    wide, narrow = (each["results"][0]["perplexity"] for each in (plain, found))
    assert narrow == pytest.approx(wide, rel=torch.finfo(torch.bfloat16).eps)


def test_16_bit_logits_are_scored_in_float32_piece_by_piece(monkeypatch):
    monkeypatch.setattr(scores, "_PIECE_ELEMENTS", 100)
    found, own = (9 * torch.randn(2, 2, 7, 30)).bfloat16()
    targets = torch.randint(30, (2, 7)).index_fill(1, torch.tensor(6), -100)
    loss = torch.nn.functional.cross_entropy(found.float().mT, targets)
    assert scores.perplexity(found, targets) == pytest.approx(float(loss.exp()), rel=1e-5)
    assert scores.error(found, own) == (found.float() - own.float()).abs().max()


@pytest.mark.parametrize("model_type, tokens", [("llama", 34), ("t5", 40), ("whisper", None)])
def test_generation(model_type, tokens, checkpoint, capsys, kernel_calls):
    options = "--mode=generate", "--new-tokens=6", "--batch=2", "--top-k=1", ON_CPU
    found = report(capsys, checkpoint(model_type), *options)
    own, dense, sparse = (row["same_tokens"] for row in found["results"][:3])
    assert (found["tokens"], found["new_tokens"], own, dense) == (tokens, 6, 12, 12)
    assert sparse < 12 or model_type != "llama"  # the others repeat one token, whatever they see
    assert 1 in queries(kernel_calls)


def test_training_has_dropout_only_when_timed(checkpoint, capsys, monkeypatch, kernel_calls):
    tasks, task = [], loading.Checkpoint.task
    monkeypatch.setattr(loading.Checkpoint, "task", lambda *x: tasks.append(task(*x)) or tasks[0])
    _, dense, sparse = report(capsys, checkpoint("gpt2"), "--mode=train", "--top-k=2", ON_CPU)[
        "results"
    ]
    assert {p.dropout_p for name, p in kernel_calls if name == "backward"} == {0, 0.1}
    assert dense["agreement"] == 1 and sparse["gradient_error"] > 1000 * dense["gradient_error"]
    weights = tasks[0].model.parameters(), tiny_models.build("gpt2", "eager").parameters()
    assert all(a.grad is None and torch.equal(a, b) for a, b in zip(*weights, strict=True))


def test_training_skips_no_layer(checkpoint, capsys, kernel_calls):
    found = report(capsys, checkpoint("wav2vec2"), "--mode=train", "--audio-seconds=1", ON_CPU)
    names = "".join(name[0] for name, problem in kernel_calls if problem.dropout_p)
    assert names and not names.replace("ffbb", "")  # both layers, in each step
    assert "LayerDrop is off" in " ".join(found["notes"])


@pytest.mark.parametrize(
    "model_type, options, medium, size, lengths",
    [
        ("vit", [], "image", "32 x 32 pixels", {5}),
        ("vit", ["--image-size=48"], "image", "48 x 48 pixels", {10}),
        ("clip", [], "image", "224 x 224 pixels", {50}),
        ("wav2vec2", ["--audio-seconds=0.5"], "sound", "0.5 s of sound", {24}),
        ("whisper", [], "sound", "1 s of sound", {50, 19}),
    ],
)
def test_synthetic_inputs(
    model_type, options, medium, size, lengths, checkpoint, capsys, kernel_calls
):
    found = report(capsys, checkpoint(model_type), *options, ON_CPU)
    assert (found["input"], found["input_size"], found["tokens"]) == (medium, size, None)
    assert found["synthetic"] and "is synthetic" in found["notes"][0]
    assert queries(kernel_calls) == lengths
    torch.manual_seed(1)
    assert report(capsys, checkpoint(model_type), *options, ON_CPU)["largest"] == found["largest"]


def test_the_processor_sets_the_image_size(tmp_path, capsys):
    tiny_models.build("dinov2", "eager").save_pretrained(tmp_path)
    settings = {"size": {"shortest_edge": 64}, "crop_size": {"height": 28, "width": 42}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    assert report(capsys, tmp_path)["input_size"] == "28 x 42 pixels"
    (tmp_path / "preprocessor_config.json").write_text("{")
    with pytest.raises(CommandError, match="preprocessor_config.json is not valid JSON"):
        run(tmp_path)


@pytest.mark.parametrize(
    "model_type, options, message",
    [
        ("vit", ["--text", __file__], "--text is for text input"),
        ("wav2vec2", ["--max-tokens=1024"], "--max-tokens is for text input"),
        ("gpt2", ["--image-size=32"], "--image-size is for image input"),
        ("vit", ["--audio-seconds=1"], "--audio-seconds is for sound input"),
        ("whisper", ["--audio-seconds=5"], "brings every sound to one length"),
        ("gpt2", ["--new-tokens=4"], "--new-tokens needs --mode generate or decode"),
        ("bert", ["--mode=generate"], "needs a model that generates"),
        ("whisper", ["--mode=decode", "--new-tokens=2"], "--mode decode needs a decoder"),
        ("gpt2", ["--mode=decode", "--unpad"], "--unpad does nothing in --mode decode"),
        ("vit", ["--mode=generate"], "needs a model that generates"),
        ("gpt2", ["--mode=generate", "--new-tokens=39"], "leaves no room for a text"),
        ("whisper", ["--mode=generate", "--new-tokens=20"], "must be at most 19"),
        ("resnet", [], "has no attention layers"),
    ],
)
def test_what_does_not_apply_gets_one_line(model_type, options, message, checkpoint):
    with pytest.raises(CommandError, match=rf"^.*{message}.*\Z"):
        run(checkpoint(model_type), *options)


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "long"])
def test_seconds_must_be_positive(seconds, capsys):
    with pytest.raises(SystemExit):
        run("never-loaded", f"--audio-seconds={seconds}")
    assert "--audio-seconds: expected a positive number" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model_type", "mode"),
    [("bert", "forward"), ("mpnet", "train"), ("llama", "generate"), ("llama", "train")],
)
def test_unpad_runs_texts_of_unequal_length(model_type, mode, tmp_path, capsys):
    folder = saved(tmp_path, tiny_models.build(model_type, "eager", pad_token_id=0))
    (tmp_path / "texts").write_text(
        "the river\n\n  rose over the post the river rose \nthe\nriver\n"
    )
    flags = folder, "--unpad", "--mode", mode, "--text", tmp_path / "texts", "--batch", 3
    found = report(capsys, *flags, *["--new-tokens", 2] * (mode == "generate"))
    assert (found["batch"], found["input_size"]) == (3, "3 texts of up to 9 tokens, 41% padding")
    own, _, unpadded = found["results"][:3]
    assert [row["unpad"] for row in found["results"][:3]] == [False, False, True]
    assert unpadded["error"] < 1e-5 and unpadded["perplexity"] == pytest.approx(own["perplexity"])
    assert unpadded["same_tokens"] == own["same_tokens"]
    assert (unpadded["gradient_error"] or 0) < 1e-5


def test_unpad_is_refused_where_it_cannot_apply(tmp_path):
    folder = saved(tmp_path, tiny_models.build("t5", "eager"))
    with pytest.raises(CommandError, match="cannot unpad T5"):
        run(folder, "--unpad")
    with pytest.raises(CommandError, match="at least two texts"):
        run(folder, "--unpad", "--batch", 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_generation_tries_each_cache(dtype, tmp_path, capsys, kernel_calls):
    flags = saved(tmp_path, tiny_models.build("llama", "eager")), "--mode", "generate"
    flags += "--new-tokens", 2, "--dtype", dtype
    own, _, *cached = report(capsys, *flags)["results"]
    assert [row["cache"] for row in cached] == ["float32", "bfloat16", "int8"][dtype != "float32" :]
    assert [row["cache_bytes"] / own["cache_bytes"] for row in cached] == (
        [1, 1 / 2, 12 / 32] if dtype == "float32" else [1, 12 / 16]
    )
    assert cached[-1]["kl_divergence"] > cached[0]["kl_divergence"]
    steps = {x.key.dtype for _, x in kernel_calls if x.query.shape[2] == 1}
    assert steps == {getattr(torch, dtype), torch.bfloat16, torch.uint8}
    assert run(*flags) == 0 and "MB in the cache after the prompt: own" in capsys.readouterr().out


def test_decoding_past_a_sliding_window(tmp_path, capsys):
    folder = saved(tmp_path, tiny_models.build("mistral", "eager", sliding_window=8))
    found = report(capsys, folder, "--mode=decode", "--new-tokens=3", ON_CPU)
    assert [row["same_tokens"] for row in found["results"][:3]] == [3, 3, 3]


def test_decoding_times_the_steps_alone(checkpoint, capsys, kernel_calls):
    found = report(capsys, checkpoint("llama"), "--mode=decode", "--new-tokens=3", ON_CPU)
    assert [row["cache"] for row in found["results"]] == [None, None, "float32", "bfloat16", "int8"]
    assert [row["same_tokens"] for row in found["results"][:3]] == [3, 3, 3]
    assert {(p.query.shape[2], p.key.shape[2]) for _, p in kernel_calls[-12:]} == {
        (1, 38), (1, 39), (1, 40)
    }  # fmt: skip
