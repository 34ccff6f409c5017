"""A converted model keeps its settings to itself, and through all that users do with it."""

import copy
import functools
import inspect
import json
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch
import transformers
from drop_ins import tiny_models
from support.processes import output_of

import fasterattn


@pytest.fixture
def top_ks(kernel_calls):
    @torch.no_grad()
    def run(model):
        kernel_calls.clear()
        model(**tiny_models.text_inputs(model))
        return [problem.top_k for _, problem in kernel_calls]

    return run


@pytest.fixture
def llama():
    return tiny_models.build("llama", "eager", layers=3)


def reloaded(model, folder, head=None, attention="fasterattn"):
    model.save_pretrained(folder)
    return (head or type(model)).from_pretrained(folder, attn_implementation=attention)


def test_nothing_of_torch_or_transformers_is_patched():
    printed = output_of("""
        import sys, torch, transformers
        from unittest import mock
        from torch.nn.attention import bias
        config = transformers.LlamaConfig(
            vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
            num_attention_heads=2,
        )
        model = transformers.LlamaForCausalLM(config)
        owners = {c for each in model.modules() for c in type(each).__mro__}
        owners |= {torch.nn.functional, torch.nn.MultiheadAttention, bias.CausalBias}
        def state():
            return {(x.__name__, n): f for x in owners for n, f in vars(x).items() if callable(f)}
        before, finders = state(), list(sys.meta_path)
        with mock.patch("torch.compiler.reset", None):
            import fasterattn
            fasterattn.convert(model, top_k=2)
            with fasterattn.activate(top_k=2):
                print([name for name, now in state().items() if before.get(name) is not now])
        assert sys.meta_path == finders
    """)
    assert printed == "[('PreTrainedModel', 'get_correct_attn_implementation')]"


def test_saving_keeps_the_precision_of_each_layer(llama, top_ks, kernel_calls, tmp_path):
    layers = fasterattn.convert(llama, precision="low").model.layers
    fasterattn.convert(layers[0])
    fasterattn.convert(layers[1], precision="high")
    top_ks(reloaded(llama, tmp_path))
    assert [problem.precision for _, problem in kernel_calls] == [None, "high", "low"]


@pytest.mark.parametrize("head", [None, transformers.AutoModel])
def test_saving_keeps_the_k_of_each_layer(head, llama, top_ks, tmp_path):
    layers = fasterattn.convert(llama, top_k=5).model.layers
    fasterattn.convert(layers[:2])
    fasterattn.convert(layers[1].self_attn, top_k=2)
    assert top_ks(reloaded(llama, tmp_path, head)) == [None, 2, 5]
    assert top_ks(reloaded(llama.model, tmp_path, transformers.AutoModel)) == [None, 2, 5]
    assert top_ks(reloaded(llama, tmp_path, attention="sdpa")) == []


def test_saving_a_model_of_several_stacks_or_towers(top_ks, tmp_path):
    t5 = fasterattn.convert(tiny_models.build("t5", "eager"), top_k=4)
    fasterattn.convert(t5.decoder, top_k=2)
    assert top_ks(reloaded(t5, tmp_path / "t5")) == [4] * 2 + [2] * 4
    llava = fasterattn.convert(tiny_models.build("llava", "eager"), top_k=4)
    fasterattn.convert(llava.language_model.layers[1], top_k=2)
    assert top_ks(reloaded(llava, tmp_path / "llava")) == [4, 2]
    assert top_ks(reloaded(llava.language_model, tmp_path / "text")) == [4, 2]


def test_a_dense_model_saves_the_config_that_it_had(llama):
    before = llama.config.to_json_string()
    assert fasterattn.convert(fasterattn.convert(llama, top_k=2)).config.to_json_string() == before


@pytest.mark.parametrize(
    "stored", [3, {"top_k": 0}, {"topk": 3}, {"parts": {"model": {"top_k": "2"}}}]
)
def test_a_config_with_bad_settings_is_refused(stored, llama, tmp_path):
    fasterattn.convert(llama).save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"fasterattn": stored}))
    with pytest.raises(ValueError, match='the config\'s "fasterattn" is'):
        type(llama).from_pretrained(tmp_path, attn_implementation="fasterattn")


def test_other_models_on_its_config_leave_it_alone(llama, top_ks):
    earlier = type(llama)(llama.config)
    later = type(llama)(fasterattn.convert(llama, top_k=2).config)
    assert top_ks(earlier) == [] and top_ks(later) == [2] * 3
    fasterattn.convert(later.model.layers[0], top_k=5)
    for other in (earlier, later, type(llama)(llama.config)):
        other.set_attn_implementation("sdpa")
        assert top_ks(other) == [] and top_ks(llama) == [2] * 3


def test_another_implementation_is_a_choice_only_through_transformers(llama, top_ks):
    fasterattn.convert(llama, top_k=2).set_attn_implementation("eager")
    assert top_ks(llama) == []
    llama.set_attn_implementation("fasterattn")
    assert top_ks(llama) == [2] * 3
    transformers.AutoModel.from_config(llama.config, attn_implementation="eager")
    with pytest.raises(ValueError, match='now names the implementation "eager"'):
        top_ks(llama)
    assert top_ks(fasterattn.convert(llama, top_k=3)) == [3] * 3


@pytest.mark.parametrize("top_k", [None, 2])
def test_whispers_timestamps_come_from_our_weights(top_k, kernel_calls):
    ids = ["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"]
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    config = transformers.WhisperConfig(
        vocab_size=20, d_model=8, num_mel_bins=4, max_source_positions=12, init_std=0.5,
        begin_suppress_tokens=None, **dict.fromkeys(ids, 1),
        **{f"{part}_{name}": x for part in ("encoder", "decoder") for name, x in sizes.items()},
    )  # fmt: skip
    own = transformers.WhisperForConditionalGeneration(config).eval()
    own.generation_config.alignment_heads, sound = [[0, 1]], torch.randn(1, 4, 24)
    model = fasterattn.convert(copy.deepcopy(own), top_k=top_k)
    options = {"return_token_timestamps": True, "max_new_tokens": 5, "min_new_tokens": 5}
    found = model.generate(sound, **options)["token_timestamps"]
    assert {(name, problem.top_k) for name, problem in kernel_calls} == {("weights", top_k)}
    assert model.config._attn_implementation == "fasterattn"
    assert top_k or torch.equal(found, own.generate(sound, **options)["token_timestamps"])


def test_revert_after_a_part_was_replaced(llama, top_ks):
    old, llama.model = (
        fasterattn.convert(llama, top_k=2).model,
        tiny_models.build("llama", "sdpa").model,
    )
    fasterattn.revert(llama)
    assert top_ks(old) == [2] * 3 and top_ks(fasterattn.revert(old)) == []
    assert [x.config._attn_implementation for x in (llama, llama.model, old)] == [
        "eager",
        "sdpa",
        "eager",
    ]


def test_threads_switch_their_own_models(llama, request):
    def switch_often(model):
        for _ in range(10):
            fasterattn.revert(fasterattn.convert(model, top_k=2))
        return model.config._attn_implementation

    models = [type(llama)(llama.config) for _ in range(4)]
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(switch_often, models)) == ["eager"] * 4


def test_its_forward_stands_for_the_models_own(llama):
    signature = inspect.signature(llama.forward)
    assert inspect.signature(fasterattn.convert(llama).forward) == signature
    replica = llama._replicate_for_data_parallel()
    replica.lm_head = torch.nn.Identity()
    assert replica(**tiny_models.text_inputs(llama)).logits.shape[-1] == llama.config.hidden_size


def test_it_trains_and_saves_under_a_trainer_in_mixed_precision(llama, top_ks, tmp_path):
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, bf16=True, use_cpu=True, report_to=[], disable_tqdm=True
    )
    trainer = transformers.Trainer(
        fasterattn.convert(llama, top_k=2), arguments, transformers.DataCollatorWithFlattening(),
        [{"input_ids": [5, 6, 7, 8]}, {"input_ids": [9, 4, 3]}],
    )  # fmt: skip
    trainer.train()
    assert top_ks(trainer.accelerator.unwrap_model(llama, keep_fp32_wrapper=False)) == [2] * 3
    saved = type(llama).from_pretrained(tmp_path / "checkpoint-1", attn_implementation="fasterattn")
    assert top_ks(saved) == [2] * 3


def test_a_copy_of_a_model_under_accelerate_runs_its_own_weights(llama):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    copied = copy.deepcopy(accelerator.prepare(fasterattn.convert(llama)))
    torch.nn.init.zeros_(copied.lm_head.weight)
    assert not copied(**tiny_models.text_inputs(llama)).logits.any()


def test_del_frees_it(llama):
    model = fasterattn.convert(copy.deepcopy(llama), top_k=2)
    model(**tiny_models.text_inputs(model))
    weight, forward = weakref.ref(model.lm_head.weight), model.forward
    del model
    assert weight() is None
    with pytest.raises(ReferenceError, match="keep the model"):
        forward()


def test_a_model_within_another_keeps_their_one_config(llama, top_ks, tmp_path):
    fasterattn.convert(llama.model, top_k=2)
    config = llama.config
    assert config is llama.model.config and top_ks(reloaded(llama, tmp_path / "llama")) == [2] * 3
    assert fasterattn.convert(llama, top_k=3).config is config
    llava = tiny_models.build("llava", "eager")
    fasterattn.convert(llava.language_model, top_k=2)
    assert llava.config.text_config is llava.language_model.config
    assert llava.vision_tower.config._attn_implementation == "eager"
    assert top_ks(llava) == top_ks(reloaded(llava, tmp_path / "llava")) == [2, 2]


def test_layers_keep_their_k_when_others_are_removed_or_added(llama, top_ks, tmp_path):
    layers = fasterattn.convert(llama, top_k=2).model.layers
    fasterattn.convert(layers[2])
    del layers[0]
    layers.append(type(layers[0])(llama.config, 0))
    assert top_ks(llama) == top_ks(reloaded(llama, tmp_path)) == [2, None, 2]


@torch.no_grad()
def test_layers_with_one_k_compile_to_one_graph(llama):
    graphs = []

    def compile_graph(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for layer in fasterattn.convert(llama, top_k=2).model.layers:
        layer.compile(fullgraph=True, backend=compile_graph)
    llama(**tiny_models.text_inputs(llama), use_cache=False)
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@torch.no_grad()
def test_it_exports_and_traces(llama):
    ids = tiny_models.text_inputs(llama)["input_ids"]
    positions = torch.arange(ids.shape[1]).expand_as(ids)
    options = {"position_ids": positions, "use_cache": False}
    expected = fasterattn.convert(llama, top_k=2)(ids, **options).logits
    exported = torch.export.export(llama, (ids,), options).module()
    torch.testing.assert_close(exported(ids, **options).logits, expected)
    llama.requires_grad_(False)
    traced = torch.jit.trace(
        lambda x, y: llama(x, None, y, use_cache=False).logits, (ids, positions)
    )
    torch.testing.assert_close(traced(ids, positions), expected)
    with pytest.raises(RuntimeError, match="whether position_ids start again is True"):
        traced(ids, positions % 5)
