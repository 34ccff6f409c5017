"""`compare` scores a checkpoint as it was saved, or gives one line and exit status 2."""

import json
import math
import shutil

import pytest
import torch
import transformers
from drop_ins import tiny_models
from safetensors.torch import load_file, save_file

from fasterattn.cli import main

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 4567\n"
WEIGHTS, CONFIG, TOKENIZER = "model.safetensors", "config.json", "tokenizer.json"
NORM = "model.norm.weight"


def save_tokenizer(folder, words):
    vocabulary = ["[PAD]", "[SEP]", "[CLS]", "[MASK]", "[UNK]", *words]
    tokenizer = transformers.BertTokenizer({token: n for n, token in enumerate(vocabulary)})
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    tiny_models.build("llama", "eager", tie_word_embeddings=False).save_pretrained(folder)
    save_tokenizer(folder, ["the"])
    return folder


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "model")


def compare(folder, *options):
    return main(
        ["compare", str(folder), "--repeats=1", "--max-tokens=20", "--device=cpu", *options]
    )


def content(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def config(name=CONFIG, **changes):
    return content(name, lambda old: json.dumps(json.loads(old) | changes).encode())


def weights(change):
    def rewrite(folder):
        tensors = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
        change(tensors)
        save_file(tensors, folder / WEIGHTS)

    return rewrite


def as_pickle(change):
    def rewrite(folder):
        torch.save(load_file(folder / WEIGHTS), folder / "pytorch_model.bin")
        (folder / WEIGHTS).unlink()
        content("pytorch_model.bin", change)(folder)

    return rewrite


DAMAGE = {
    "one weight missing": (weights(lambda all_: all_.pop(NORM)), f"would be random: {NORM}"),
    "head missing": (weights(lambda all_: all_.pop("lm_head.weight")), "random: lm_head.weight"),
    "no weights in the file": (weights(dict.clear), "has missing weights"),
    "wrong shape": (weights(lambda all_: all_.update({NORM: torch.ones(3)})), "has shape [3]"),
    "truncated": (content(WEIGHTS, lambda old: old[:-100]), "cannot load the weights"),
    "empty": (content(WEIGHTS, lambda _: b""), "cannot load the weights"),
    "pointer": (content(WEIGHTS, lambda _: POINTER), "model.safetensors is a Git LFS pointer"),
    "truncated pickle": (as_pickle(lambda old: old[:-100]), "cannot load the weights"),
    "pointer pickle": (as_pickle(lambda _: POINTER), "pytorch_model.bin is a Git LFS pointer"),
    "more layers": (config(num_hidden_layers=3), "has missing weights"),
    "fewer layers": (config(num_hidden_layers=1), "more layers or biases than its config.json"),
    "a bias too many": (
        weights(lambda all_: all_.update({"model.layers.0.mlp.up_proj.bias": torch.ones(3)})),
        "than its config.json: model.layers.0.mlp.up_proj.bias",
    ),
    "another width": (config(intermediate_size=7), "do not fit its config.json"),
    "a word for a number": (config(hidden_size="wide"), "expected int"),
    "no heads": (config(num_attention_heads=0), "config.json"),
    "unknown type": (config(model_type="nonesuch"), "nonesuch"),
    "unknown activation": (config(hidden_act="SILU"), "a model from the config.json"),
    "not a model's class": (config(architectures=["pipeline"]), "a model from the config.json"),
    "config cut": (content(CONFIG, lambda old: old[:50]), "config.json is not valid JSON: "),
    "config is a list": (content(CONFIG, lambda _: b"[]"), "cannot load the config.json"),
    "tokenizer cut": (
        content(TOKENIZER, lambda old: old[:50]),
        "tokenizer.json is not valid JSON: ",
    ),
    "a word for a length": (
        config("tokenizer_config.json", model_max_length="512"),
        "model_max_length of '512'",
    ),
    "tokenizer is empty": (content(TOKENIZER, lambda _: b"{}"), "cannot load the tokenizer"),
    "tokenizer pointer": (content(TOKENIZER, lambda _: POINTER), "is a Git LFS pointer"),
    "another tokenizer": (
        lambda folder: save_tokenizer(folder, [*map(str, range(2000)), "the"]),
        "gives the token 2005",
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_gets_one_line(name, folder, capsys):
    damage, message = DAMAGE[name]
    damage(folder)
    capsys.readouterr()
    assert compare(folder, "--json") == 2
    printed = capsys.readouterr()
    [line] = printed.err.splitlines()
    assert message in line and str(folder) in line
    assert printed.out == ""


def test_the_weights_of_another_head_do_no_harm(folder):
    weights(lambda all_: all_.update({"score.weight": torch.ones(3)}))(folder)
    assert compare(folder) == 0


def test_a_config_may_ask_for_tuples(folder):
    config(return_dict=False)(folder)
    assert compare(folder) == 0


@pytest.mark.parametrize(("factor", "agreement"), [(math.nan, None), (1e6, 1)])
def test_what_is_not_finite_is_null(factor, agreement, folder, capsys):
    weights(lambda all_: all_[NORM].mul_(factor))(folder)
    assert compare(folder, "--json") == 0
    dense = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["results"][1]
    assert (dense["perplexity"], dense["agreement"]) == (None, agreement)


def test_what_a_model_prints_stays_out_of_the_json(folder, monkeypatch, capsys):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "eval", lambda self: print("ready") or self)
    assert compare(folder, "--json") == 0
    printed = capsys.readouterr()
    assert "ready" in printed.err and json.loads(printed.out)["kind"] == "decoder"
