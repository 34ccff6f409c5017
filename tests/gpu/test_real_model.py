"""distilgpt2 on the Triton kernels, against its own attention and against the reference."""

import importlib

import pytest

from fasterattn.testing._verify import deviation

pytest.importorskip("transformers", minversion="5.20")

from drop_ins import hub
from gpu import real_model


@pytest.mark.download
@pytest.mark.parametrize("top_k", [None, real_model.TOP_K], ids=["dense", "top-k"])
def test_a_training_step(target, monkeypatch, top_k):
    hub.require(real_model.NAME)
    model, tokens = (x.to(target.device) for x in real_model.load())
    backend, passes = importlib.import_module("fasterattn.backends.triton"), []
    backward = backend.backward
    monkeypatch.setattr(backend, "backward", lambda *x: passes.append(x[0].top_k) or backward(*x))

    ours = real_model.step(model, tokens, "triton", top_k)
    assert passes == [top_k] * model.config.n_layer
    theirs = None if top_k is None else "reference"
    plain = real_model.step(model, tokens, theirs, top_k)
    exact = real_model.step(model.double(), tokens, theirs, top_k)
    for name, factor, *results in zip(
        ("logits", "gradients"), (2, 3), ours, plain, exact, strict=True
    ):
        assert (found := deviation(name, *results, factor)).passes, found
