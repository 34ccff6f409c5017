"""`convert` and `revert` take effect or refuse, whatever has been done to a module."""

import copy
import functools
import sys
import types

import accelerate.hooks
import peft
import pytest
import torch
import torch.distributed as dist
from drop_ins.agreement import assert_agrees
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.utils import parametrizations, parametrize, prune

import fasterattn

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture
def layer():
    return torch.nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True).eval()


@pytest.fixture
def run(kernel_calls):
    """The `top_k` of each kernel call of a model, in inference, where torch has a fast path."""

    def top_ks(model):
        kernel_calls.clear()
        with torch.no_grad():
            model(torch.randn(2, 6, 8))
        return [problem.top_k for _, problem in kernel_calls]

    return top_ks


@pytest.fixture(scope="module")
def mesh():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def in_place(change):
    def wrap(layer, mesh):
        change(layer.self_attn)
        return layer

    return wrap


def hook(module):
    accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())


def sharded(layer, mesh):
    fsdp.fully_shard(layer.self_attn, mesh=mesh)
    return fsdp.fully_shard(layer, mesh=mesh)


def lora(layer, mesh):
    return peft.get_peft_model(layer, peft.LoraConfig(target_modules=["self_attn"])).eval()


WRAPPERS = {
    "parametrized": in_place(lambda m: parametrizations.weight_norm(m, "in_proj_weight")),
    "weight-norm-hook": in_place(lambda m: torch.nn.utils.weight_norm(m, "in_proj_weight")),
    "pruned": in_place(lambda m: prune.l1_unstructured(m, "in_proj_weight", 0.5)),
    "accelerate": in_place(hook),
    "accelerate-removed": in_place(
        lambda m: hook(m) or accelerate.hooks.remove_hook_from_module(m)
    ),
    "checkpointed": lambda layer, mesh: checkpoint_wrapper(layer),
    "compiled": lambda layer, mesh: torch.compile(layer, backend="eager"),
    "ddp": lambda layer, mesh: torch.nn.parallel.DistributedDataParallel(layer),
    "fsdp-1": lambda layer, mesh: fsdp.FullyShardedDataParallel(
        layer, device_id=torch.device("cpu"), sharding_strategy=fsdp.ShardingStrategy.NO_SHARD
    ),
    "fsdp-2": sharded,
    "lora": lora,
}


@pytest.mark.parametrize("converted_first", [False, True], ids=["wrapped-first", "converted-first"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_both_take_effect(wrapper, converted_first, layer, mesh, run):
    torch.compiler.reset()
    model = WRAPPERS[wrapper](fasterattn.convert(layer) if converted_first else layer, mesh)
    assert run(model) == [None] * converted_first
    assert run(fasterattn.convert(model, top_k=2)) == [2]
    assert run(fasterattn.convert(model, top_k=3)) == [3]
    assert run(fasterattn.revert(model)) == []


def test_a_parametrization_stays_whole_and_its_copies_stay_torchs(layer, run):
    parametrizations.weight_norm(layer.self_attn, "in_proj_weight")
    converted = fasterattn.convert(copy.deepcopy(layer))
    assert_agrees(converted, layer, torch.randn(2, 6, 8))
    assert run(layer) == []
    parametrize.remove_parametrizations(converted.self_attn, "in_proj_weight")
    assert type(converted.self_attn) is fasterattn.nn.MultiheadAttention
    assert run(converted) == [None] and run(layer) == []


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_a_dynamically_quantised_model(run):
    model = torch.nn.Sequential(torch.nn.TransformerEncoderLayer(8, 2, 8)).eval()
    assert run(fasterattn.convert(torch.ao.quantization.quantize_dynamic(model), top_k=2)) == [2]


def in_a_closure(module):
    forward = module.forward
    module.forward = functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))


def in_a_partial(module):
    module.forward = functools.partial(module.forward, average_attn_weights=False)


def in_an_object(module):
    holder = types.SimpleNamespace(original=module.forward)
    module.forward = lambda *args, **kwargs: holder.original(*args, **kwargs)


def compiled(module):
    module.forward = torch.compile(module.forward, backend="eager")


@pytest.mark.parametrize("hold", [in_a_closure, in_a_partial, in_an_object, compiled])
def test_a_forward_that_is_held_out_of_reach(hold, layer, run):
    early = fasterattn.convert(copy.deepcopy(layer))
    hold(layer.self_attn)
    with pytest.raises(ValueError, match="convert the model before it is wrapped"):
        fasterattn.convert(layer, top_k=2)
    assert type(layer.self_attn) is torch.nn.MultiheadAttention

    hold(early.self_attn)  # as advised
    assert run(fasterattn.convert(early, top_k=2)) == [2]
    with pytest.raises(ValueError, match="remove the wrapper, revert, and wrap again"):
        fasterattn.revert(early)
    assert run(early) == [2]
    del early.self_attn.forward
    assert run(fasterattn.revert(early)) == []


def test_a_copy_that_still_runs_the_original_is_refused(layer):
    in_a_closure(fasterattn.convert(layer).self_attn)
    with pytest.raises(ValueError, match="has a forward that does not call fasterattn's"):
        fasterattn.convert(copy.deepcopy(layer), top_k=2)


@pytest.mark.parametrize("base", [torch.nn.MultiheadAttention, fasterattn.nn.MultiheadAttention])
def test_a_replaced_forward_is_refused(base):
    class Replacing(base):
        def forward(self, query, key, value):
            return query @ key.mT @ value

    patched = base(8, 2)
    patched.forward = types.MethodType(Replacing.forward, patched)
    for module in (Replacing(8, 2), patched):
        with pytest.raises(ValueError, match=r"(does not call|subclasses) .*activate\(\)"):
            fasterattn.convert(module, top_k=2)(*torch.randn(3, 5, 8))


class Keeping(torch.nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention, self.attend = attention, attention.forward

    def forward(self, x):
        return self.attend(x, x, x)


class Parent(torch.nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention


class Unbound(Parent):
    def forward(self, x):
        return torch.nn.MultiheadAttention.forward(self.attention, x, x, x)


class Projecting(Parent):
    def forward(self, x):
        operands = torch.nn.functional.linear(x, self.attention.in_proj_weight).chunk(3, -1)
        return torch.nn.functional.scaled_dot_product_attention(*operands)


class Functional(Parent):
    def forward(self, x):
        weights = self.attention.in_proj_weight, self.attention.out_proj.weight
        return torch.nn.functional.multi_head_attention_forward(
            x, x, x, 8, 2, weights[0], None, None, None, False, 0.0, weights[1], None
        )


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("parent", [Keeping, Unbound, Projecting, Functional])
def test_a_parent_that_goes_round_the_module(parent, is_compiled, layer, run):
    model = parent(layer.self_attn).train()
    with pytest.raises(ValueError, match=r"goes round its MultiheadAttention .*activate\(\)"):
        fasterattn.convert(model, top_k=2)
        run(torch.compile(model, backend="eager") if is_compiled else model)
    fasterattn.revert(model)
    assert not (model._forward_hooks or model._forward_pre_hooks)
    assert type(model.attention) is torch.nn.MultiheadAttention
    with fasterattn.activate(top_k=2):  # as advised
        assert run(model) == [2]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_parent_may_leave_the_module_out(is_compiled, layer, kernel_calls):
    class Optional(Parent):
        def forward(self, x, memory=None):
            return x if memory is None else self.attention(x, memory, memory)[0]

    model, x = fasterattn.convert(Optional(layer.self_attn), top_k=2), torch.randn(2, 6, 8)
    assert model.attention.in_proj_weight.dtype is torch.float32
    model = torch.compile(model, backend="eager", fullgraph=True) if is_compiled else model
    assert model(x) is x and model(x, x).shape == x.shape
    assert [problem.top_k for _, problem in kernel_calls] == [2]


def test_a_parent_with_a_softmax_of_its_own_converts(run):
    class Gated(torch.nn.TransformerEncoderLayer):
        def forward(self, x):
            return super().forward(x) * x.softmax(-1)

    assert run(fasterattn.convert(Gated(8, 2, 8), top_k=2)) == [2]


def test_a_library_that_clears_all_hooks(layer, run):
    fasterattn.convert(layer, top_k=2).self_attn._forward_pre_hooks.clear()
    with pytest.raises(ValueError, match=r"call fasterattn.convert\(model, top_k=2\) again"):
        run(layer)
    assert run(fasterattn.convert(layer, top_k=2)) == [2]
    masks = torch.zeros(6, 6), torch.ones(2, 6), torch.randn(2, 6, 8)
    assert torch.equal(layer.self_attn.merge_masks(*masks)[0], torch.ones(2, 2, 6, 6))


def test_a_parent_that_keeps_our_forward(layer, run):
    model = fasterattn.convert(Keeping(fasterattn.convert(layer.self_attn)), top_k=2)
    with pytest.raises(ValueError, match="remove the wrapper"):
        fasterattn.revert(model)
    assert run(model) == [2]


def test_a_subclass_converts_once_it_derives_from_ours(run):
    def subclass_of(base):
        class Attending(base):
            def forward(self, x):
                return super().forward(x, x, x)

        return Attending(8, 2)

    with pytest.raises(ValueError, match=r"derive it from fasterattn.nn.MultiheadAttention"):
        fasterattn.convert(subclass_of(torch.nn.MultiheadAttention))
    model = subclass_of(fasterattn.nn.MultiheadAttention)
    assert run(fasterattn.convert(model, top_k=2)) == [2]
    assert run(fasterattn.revert(model)) == [None]


def test_a_patch_of_torchs_class_is_not_dropped(layer, monkeypatch):
    forward = torch.nn.MultiheadAttention.forward
    patched = functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))
    monkeypatch.setattr(torch.nn.MultiheadAttention, "forward", patched)
    with pytest.raises(ValueError, match=r"MultiheadAttention.forward is patched"):
        fasterattn.convert(layer)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_scripted_and_statically_quantised_modules_are_named(layer):
    with pytest.raises(ValueError, match="MultiheadAttention is TorchScript"):
        fasterattn.convert(torch.jit.trace(layer, torch.randn(2, 6, 8), check_trace=False))
    quantisable = torch.ao.nn.quantizable.MultiheadAttention(8, 2)
    with pytest.warns(UserWarning, match="before it is patched or quantised"):
        fasterattn.convert(torch.nn.ModuleList([layer, quantisable]))
