"""Builds a small random model of any transformers architecture, and inputs for it."""

import inspect

import numpy
import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, LENGTH, PADDING = 120, 12, 3
PACKED_LENGTHS = 5, 9, 3  # no multiples of a chunk or a block
_MOST_PARAMETERS, _LARGEST_IMAGE = 30_000_000, 512

# Architectures spell their sizes in many ways. A config gets those of these that it knows.
_SIZES = {
    name: size
    for size, names in (
        (VOCABULARY, "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size"),
        (VOCABULARY, "vocab_size_per_layer_input entity_vocab_size encoder_hash_byte_group_vocab"),
        (32, "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim"),
        (32, "cross_attention_hidden_size pooler_hidden_size projection_dim"),
        (48, "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim d_inner dff"),
        (48, "ffn_hidden_size hidden_dim intermediate_size_mlp"),
        (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
        (16, "expert_ffn_hidden_size kv_lora_rank q_lora_rank o_lora_rank"),
        (4, "num_attention_heads n_head n_heads num_heads attention_heads"),
        (4, "encoder_attention_heads decoder_attention_heads"),
        (8, "head_dim d_kv d_head kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim"),
        (4, "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim"),
        (2, "num_key_value_heads num_experts_per_tok moe_topk moe_k"),
        (1, "n_group topk_group eos_token_id"),
        (0, "pad_token_id"),
        (2, "bos_token_id decoder_start_token_id"),
        (5, "sliding_window"),
        (4, "mamba_n_heads mamba_num_heads n_mamba_heads mamba_d_state ssm_state_size state_size"),
        (4, "mamba_chunk_size linear_num_key_heads linear_num_value_heads linear_num_heads"),
        (16, "mamba_d_head mamba_head_dim linear_key_head_dim linear_value_head_dim"),
        (64, "mamba_d_ssm"),
        (1, "n_groups mamba_n_groups n_shared_experts"),
        # Layers that choose their keys keep fewer than there are, and Llama 4 has several chunks.
        (4, "index_topk indexer_budget attention_chunk_size"),
        (2, "index_block_size index_topk_blocks index_kpool"),
        (2, "indexer_compress_ratio"),
        (16, "index_head_dim indexer_head_dim"),
    )
    for name in names.split()
}
_DEPTHS = (
    "num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth",
    "encoder_layers", "decoder_layers", "num_decoder_layers", "num_encoder_layers",
)  # fmt: skip
_SOMETIMES_UNSET = (
    "vocab_size", "pad_token_id", "head_dim", "moe_intermediate_size",
    "num_experts", "n_routed_experts", "n_shared_experts", "num_experts_per_tok",
)  # fmt: skip
_ROTARY_SIZES = "head_dim", "qk_rope_head_dim", "v_head_dim", "index_head_dim"
_FEATURES = ("num_mel_bins", "feature_projection_input_dim", "input_dim")
_HEADS = (
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)
MODEL_TYPES = sorted({model_type for names in _HEADS for model_type in names})

_UNGROUPED = {"num_key_value_heads": 4}
_HYBRID = {"layer_types": ["linear_attention", "indexed_attention"]}
_INDEXER = {name: _SIZES[name] for name in _SIZES if name.startswith("indexer_")}
# Options for `build` that give each of these a layer which passes `indices` or `block_indices`.
CHOOSING_KEYS = {
    "axk2": _UNGROUPED,
    "deepseek_v32": _UNGROUPED,
    "dots3_note_text": _UNGROUPED,
    "glm5_next_text": _UNGROUPED | _HYBRID | {"qk_rope_head_dim": 0},
    "glm_moe_dsa": _UNGROUPED,
    "hy_v4": _UNGROUPED,
    "hy_v4_vl_text": _UNGROUPED | {"keep": _ROTARY_SIZES},
    "minimax_m3_vl_text": {},
    "mistral_large4_text": _UNGROUPED,
    "qwen4_exp_text": _HYBRID | _INDEXER | {"indexer_n_heads": 4, "indexer_kv_heads": 1},
    "qwen4_moe_text": _HYBRID,
    "qwen4_text": _HYBRID,
}


def attempts(model_type):
    """Options for `build` to try in turn, as no one recipe suits every architecture."""
    default, tried = transformers.CONFIG_MAPPING[model_type](), []
    known = set(_setting_names(default.to_dict()))
    for recipe in [CHOOSING_KEYS[model_type]] if model_type in CHOOSING_KEYS else _recipes():
        sizes, forced = _sizes(**recipe)
        effect = {name: (size, name in forced) for name, size in sizes.items() if name in known}
        if effect not in tried:
            tried.append(effect)
            yield recipe


def _setting_names(settings):
    for name, setting in settings.items():
        yield name
        if isinstance(setting, dict):
            yield from _setting_names(setting)


def _recipes():
    for layers in (2, 4, None):  # a hybrid may need several to have one with attention
        yield {"layers": layers}
        yield {"layers": layers, "num_key_value_heads": 4}
        yield {"layers": layers, "keep": _ROTARY_SIZES}
    yield {name: _SIZES[name] for name in _SOMETIMES_UNSET} | {"num_key_value_heads": 4}
    yield {"hidden_size": 512, "head_dim": 128, "pad_token_id": 0}  # for fixed rotary sections
    yield {"attn_layer_indices": [1], "attn_layer_offset": 1, "attn_layer_period": 2}
    yield {"layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 4}
    yield {"num_kv_shared_layers": 0, "hidden_size": 256, "head_dim": 64, "pad_token_id": 0}
    yield {"layers": 4, "num_key_value_heads": 4, "qk_rope_head_dim": 0}
    yield {"keep": tuple(_SIZES), "layers": None}


def _sizes(layers=2, keep=(), **settings):
    """What to set in a config, and the part that holds even where the default is no integer."""
    sizes = _SIZES | (dict.fromkeys(_DEPTHS, layers) if layers else {}) | settings
    return {name: size for name, size in sizes.items() if name not in keep}, settings


def build(model_type, attention, dropout=True, **recipe):
    """The same weights for the same arguments, whatever the `attention`."""
    name = next(names[model_type] for names in _HEADS if model_type in names)
    model_class = getattr(transformers, name if isinstance(name, str) else name[0])

    def construct():
        config = _shrunk(transformers.CONFIG_MAPPING[model_type](), *_sizes(**recipe), dropout)
        if name in _HEADS[2].values() and getattr(config, "is_decoder", None) is False:
            config.is_decoder = True
        return model_class._from_config(
            config, attn_implementation=attention, experts_implementation="eager"
        )

    with torch.device("meta"):
        if (count := construct().num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"still has {count:,} parameters")
    torch.manual_seed(0)
    return disturbed(construct())


def disturbed(model):
    model = model.float().eval()
    if model.can_generate():
        model.generation_config.decoder_start_token_id = _SIZES["decoder_start_token_id"]
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():  # so that no sink, gate or bias stays at zero
                parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def _shrunk(default, sizes, forced, dropout):
    known = default.to_dict()
    changes = {
        name: size
        for name, size in sizes.items()
        if name in known and (type(known[name]) is int or name in forced)
    }
    if not dropout:
        changes |= {name: 0.0 for name in known if "drop" in name and type(known[name]) is float}
    if "index_block_size" in known:  # MiniMax M3 has no sparse layer by default
        layers = changes.get("num_hidden_layers", known["num_hidden_layers"])
        changes["layer_types"] = ["full_attention"] + ["indexed_attention"] * (layers - 1)
        changes["index_n_heads"] = changes.get("num_key_value_heads", known["index_n_heads"])
    if (image := known.get("image_size")) and numpy.max(image) > _LARGEST_IMAGE:
        changes["image_size"] = 256 if isinstance(image, int) else [256] * len(image)
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            changes[name] = _shrunk(part, sizes, forced, dropout).to_dict()
    return type(default)(**changes)


def text_inputs(model, padding=None):
    """Two sequences; with `padding` "left" or "right", the second is the shorter."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(4, VOCABULARY, (2, LENGTH), generator=generator)
    inputs = {"input_ids": ids}
    if padding is not None:
        inputs["attention_mask"] = torch.ones_like(ids)
        inputs["attention_mask"][1, :PADDING] = 0
        if padding == "right":
            inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids[:, :7].flip(1)
    return inputs


def packed_inputs(padding=0):
    """One row of several sequences, as `DataCollatorWithFlattening` gives it."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(4, VOCABULARY, (1, sum(PACKED_LENGTHS) + padding), generator=generator)
    starts = torch.tensor([0, *PACKED_LENGTHS]).cumsum(0).int()
    return {
        "input_ids": ids,
        "position_ids": torch.cat([torch.arange(n) for n in (*PACKED_LENGTHS, padding)])[None],
        "cu_seq_lens_q": starts, "cu_seq_lens_k": starts,
        "max_length_q": max(PACKED_LENGTHS), "max_length_k": max(PACKED_LENGTHS),
    }  # fmt: skip


def other_inputs(model):
    """Images or sound, for a model that takes them; or None."""
    generator, config = torch.Generator().manual_seed(0), model.config
    accepted = inspect.signature(model.forward).parameters
    if grid := next((name for name in accepted if name.endswith("grid_thw")), None):
        return None if "input_ids" in accepted else _patches(config, accepted, grid, generator)
    if "pixel_values" in accepted and (
        "input_ids" not in accepted
        or hasattr(model, "logit_scale")
        or accepted["pixel_values"].default is not None
    ):
        size = getattr(getattr(config, "vision_config", config), "image_size", 64)
        size = (size, size) if isinstance(size, int) else size
        images = {"pixel_values": torch.randn(1, 3, *size, generator=generator)}
        if "image_sizes" in accepted and "input_ids" not in accepted:
            images["image_sizes"] = torch.tensor([size])
        return images | (text_inputs(model, "right") if "input_ids" in accepted else {})
    if model.main_input_name == "input_values":
        sound = {"input_values": torch.randn(2, 4000, generator=generator)}
    elif model.main_input_name == "input_features" and hasattr(config, "max_source_positions"):
        shape = 2, getattr(config, "num_mel_bins", 80), 2 * config.max_source_positions
        return {"input_features": torch.randn(shape, generator=generator)} | _prompt(accepted)
    elif model.main_input_name == "input_features":
        encoder = getattr(config, "encoder_config", config)
        width = next((getattr(encoder, name) for name in _FEATURES if hasattr(encoder, name)), 80)
        sound = {"input_features": torch.randn(2, 64, width, generator=generator)}
    else:
        return None
    length = sound[model.main_input_name].shape[1]
    mask = torch.arange(length) < torch.tensor([[length], [length * 3 // 4]])
    return sound | {"attention_mask": mask.long()} | _prompt(accepted)


def _patches(config, accepted, grid, generator):
    """Two images of unequal size, cut into patches and packed."""
    sizes = torch.tensor([[1, 4, 4], [1, 4, 8]])
    patch = numpy.prod(numpy.broadcast_to(getattr(config, "patch_size", 14), 2))
    width = 3 * (getattr(config, "temporal_patch_size", None) or 1) * int(patch)
    return {next(iter(accepted)): torch.randn(48, width, generator=generator), grid: sizes}


def _prompt(accepted):
    ids = torch.tensor([[2, 7, 9], [2, 5, 4]])
    return {"decoder_input_ids": ids} if "decoder_input_ids" in accepted else {}


def prediction(model, inputs):
    """The model's first output, without the positions that are padding."""
    output = model(**inputs)[0]
    mask = inputs.get("attention_mask")
    if mask is not None and output.shape[:2] == mask.shape:
        return output[mask.bool()]
    return output


def generated_logits(model, inputs, **options):
    inputs = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    output = model.generate(
        **inputs, max_new_tokens=3, min_new_tokens=3, do_sample=False, disable_compile=True,
        output_logits=True, return_dict_in_generate=True, **options,
    )  # fmt: skip
    return torch.stack(output.logits)
