"""Attention's share of the time, on a clock that only chosen operators advance."""

from collections import Counter

import pytest
import torch
import transformers
from drop_ins import tiny_models
from support.comparing import report, run, saved
from torch.utils._python_dispatch import TorchDispatchMode

from fasterattn._bench.errors import CommandError
from fasterattn._bench.models import comparison
from fasterattn._bench.models.attention_share import attention_share

CPU = torch.device("cpu")


class Clock(TorchDispatchMode):
    """A linear layer's product takes a second, and each of attention's operators takes seven."""

    def __init__(self):
        super().__init__()
        self.spent = Counter()

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name in ("mm", "addmm"):
            self.spent["other"] += 1
        elif name in ("bmm", "_softmax", "_softmax_backward_data") or "scaled_dot" in name:
            self.spent["attention"] += 7
        return operator(*args, **kwargs or {})

    def planted_share(self):
        assert self.spent["attention"] and self.spent["other"]
        return self.spent["attention"] / self.spent.total()


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("fasterattn._bench.models.attention_share.perf_counter", clock.spent.total)
    return clock


@pytest.mark.parametrize("training", [False, True], ids=["forward", "train"])
@pytest.mark.parametrize("own", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", ["gpt2", "t5", "vit"])
def test_the_planted_share_is_found(model_type, own, training, clock):
    model = tiny_models.build(model_type, own).train(training)
    inputs = tiny_models.other_inputs(model) or tiny_models.text_inputs(model)

    def work():
        output = model(**inputs)[0]
        if training:
            output.sum().backward()

    with clock:
        assert attention_share(work, CPU) == clock.planted_share()


def test_freeing_the_saved_weights_is_attention(clock):
    model = tiny_models.build("gpt2", "eager").train()
    ids, freed = torch.zeros(1, 13, dtype=torch.long), []

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()

        def __del__(self):
            if self.tensor.shape[-2:] == (13, 13):
                freed.append(self.tensor.shape)
                clock.spent["attention"] += 5

    def work():
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            model(ids)[0].sum().backward()

    with clock:
        assert attention_share(work, CPU) == clock.planted_share()
    assert freed


def test_work_without_attention_has_no_share():
    look_up = transformers.AttentionInterface.get_interface
    with pytest.raises(ValueError, match="never calls"):
        attention_share(lambda: None, CPU)
    assert transformers.AttentionInterface.get_interface is look_up


@pytest.mark.parametrize("mode", ["forward", "generate", "train"])
def test_compare_reports_the_share_of_the_models_own(
    mode, clock, tmp_path, capsys, monkeypatch, kernel_calls
):
    def on_the_clock(work, device):
        before = len(kernel_calls)
        with clock:
            share = attention_share(work, device)
        assert len(kernel_calls) == before > 0
        return share

    monkeypatch.setattr(comparison, "attention_share", on_the_clock)
    folder = saved(tmp_path, tiny_models.build("gpt2", "eager"))
    found = report(capsys, folder, "--mode", mode, "--device=cpu")
    assert found["attention_share"] == clock.planted_share()
    assert found["best_speedup"] == 1 / (1 - clock.planted_share())


def test_attention_that_cannot_be_timed_gives_no_share(tmp_path, capsys, kernel_calls):
    tiny_models.build("siglip_vision_model", "eager").save_pretrained(tmp_path)  # pools with MHA
    found = report(capsys, tmp_path, "--device=cpu")
    assert (found["attention_share"], found["best_speedup"]) == (None, None)
    assert "share cannot be measured" in " ".join(found["notes"]) and kernel_calls


def test_a_model_that_never_calls_our_kernels_gets_no_verdict(tmp_path, monkeypatch):
    folder = saved(tmp_path, tiny_models.build("bert", "eager"))
    monkeypatch.setattr(transformers.BertLayer, "forward", lambda _, states, *__, **___: states)
    with pytest.raises(CommandError, match="never calls fasterattn's kernels"):
        run(folder)
