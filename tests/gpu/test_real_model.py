"""distilgpt2 on the Triton kernels, against its own attention and against the reference."""

import copy

import pytest
import torch

import fasterattn
from fasterattn import backends
from fasterattn.testing._rule import deviation

pytest.importorskip("transformers", minversion="5.20")

import transformers
from drop_ins import hub

NAME = "distilbert/distilgpt2"
TEXT = (
    "Ada Lovelace wrote to the Royal Society about a machine that could work on music as well as "
    "on numbers. She had seen only a small part of it built, in a drawing room in London, and yet "
    "she described how its cards might be read again and again to repeat a step. A century later, "
    "the engineers who built the first computers found that she had been"
)
NEW_TOKENS = 4


def results(model, tokens):
    """The logits, the attention layers' gradients, each new token's logits, and all the tokens."""
    weights = [block.attn.c_attn.weight for block in model.transformer.h]
    logits = model(tokens, use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:])
    gradients = torch.stack(torch.autograd.grad(loss, weights))
    generated = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), do_sample=False, output_logits=True,
        min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, return_dict_in_generate=True,
    )  # fmt: skip
    return logits.detach(), gradients, torch.stack(generated.logits), generated.sequences


@pytest.mark.download
@pytest.mark.parametrize("top_k", [None, 6], ids=["dense", "top-k"])
def test_training_and_generation(target, monkeypatch, top_k):
    if target.interpreted:
        pytest.skip("the simulator runs it, compiled and faster")
    hub.require(NAME)
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    own = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval().to(target.device)
    converted, tokens = fasterattn.convert(copy.deepcopy(own), top_k=top_k), tokens.to(own.device)
    assert tokens.shape[1] > 64  # past one tile
    kernels, calls = backends.kernels("triton"), []

    def spy_on(name, function):
        def spy(problem, *arguments):
            calls.append((name, problem.query.shape[2], problem.top_k))
            return function(problem, *arguments)

        monkeypatch.setattr(kernels, name, spy)

    spy_on("forward", kernels.forward)
    spy_on("backward", kernels.backward)
    monkeypatch.setattr(backends.cpu, "forward_if_simple", lambda *_: None)
    monkeypatch.setattr(backends, "choose", lambda *_: "triton")
    *ours, sequence = results(converted, tokens)
    passes = [(name, tokens.shape[1]) for name in ("forward", "backward", "forward")]
    passes += [("forward", 1)] * (NEW_TOKENS - 1)
    assert calls == [(*each, top_k) for each in passes for _ in range(own.config.n_layer)]

    monkeypatch.setattr(backends, "choose", lambda *_: "reference")
    theirs = own if top_k is None else converted
    *plain, _ = results(theirs, tokens)
    *exact, expected_sequence = results(theirs.double(), tokens)
    assert torch.equal(sequence, expected_sequence)
    factors = {"logits": 2, "gradients": 3, "generated logits": 2}
    for (name, factor), *three in zip(factors.items(), ours, plain, exact, strict=True):
        assert (found := deviation(name, *three, factor)).passes, found
