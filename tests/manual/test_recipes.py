"""The migration guide's recipes run our kernels and keep the results, and its warnings are true."""

import contextlib
import copy
import re
import types
from pathlib import Path

import pytest
import torch
import transformers
from drop_ins import tiny_models
from drop_ins.agreement import called
from support.processes import output_of

import fasterattn

ROOT = Path(__file__).resolve().parents[2]
RECIPES = dict(
    re.findall(
        r"^### `?(.*?)`?\n.*?^```python\n(.*?)^```",
        (ROOT / "docs/migration.md").read_text().partition("\n## Recipes\n")[2],
        re.DOTALL | re.MULTILINE,
    )
)
UNSWITCHED = types.SimpleNamespace(
    convert=lambda model, **_: model, activate=contextlib.nullcontext
)
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "ferry", "crossed", "bay"]


def bert():
    config = transformers.BertConfig(
        vocab_size=16, num_hidden_layers=1, initializer_range=0.3, **SMALL
    )
    return transformers.BertModel(config).eval()


def embedder(folder):
    from sentence_transformers import SentenceTransformer

    bert().save_pretrained(folder)
    transformers.BertTokenizer({word: n for n, word in enumerate(WORDS)}).save_pretrained(folder)
    return SentenceTransformer(str(folder), device="cpu", local_files_only=True)


def pipeline(_):
    import diffusers

    unet = diffusers.UNet2DModel(
        sample_size=4, block_out_channels=[8], layers_per_block=1, norm_num_groups=2,
        down_block_types=["AttnDownBlock2D"], up_block_types=["AttnUpBlock2D"],
    )  # fmt: skip
    return diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler(10))


def llama(_=None):
    return tiny_models.build("llama", "sdpa")


MODELS = {
    "sentence-transformers": embedder,
    "peft": llama,
    "diffusers": pipeline,
    "generate_batch": llama,
}


@pytest.mark.parametrize("name", sorted({*RECIPES, *MODELS}))
def test_recipe(name, kernel_calls, tmp_path):
    model = MODELS[name](tmp_path)

    def output(package):
        names = {"fasterattn": package, "model": copy.deepcopy(model)}
        names["input_ids"] = torch.arange(4, 12)[None]
        torch.manual_seed(0)
        exec(RECIPES[name], names)
        if name == "generate_batch":
            tokens = [result.generated_tokens for result in names["output"].values()]
            assert [len(each) for each in tokens] == [3, 3]
            return tokens
        return names["output"]

    expected = output(UNSWITCHED)
    assert kernel_calls == []
    torch.testing.assert_close(output(fasterattn), expected)
    assert {*called(kernel_calls)} == ({"forward", "backward"} if name == "peft" else {"forward"})


def test_a_saved_export_needs_the_import():
    printed = output_of(f"""
        import logging, pytest, torch
        logging.disable()
        path = {str(ROOT / "tests/data/release-0.1.0/program-float32.pt2")!r}
        with pytest.raises(RuntimeError):
            torch.export.load(path)
        import fasterattn
        print("fasterattn.attention" in str(torch.export.load(path).graph))
    """)
    assert printed == "True"


@pytest.mark.parametrize(
    "build, keywords",
    [
        (llama, {"use_cache": False}),
        (llama, {}),
        (bert, {}),
        (lambda: tiny_models.build("distilbert", "sdpa"), {}),
    ],
    ids=["no-cache", "cache", "encoder", "not-handed-on"],
)
def test_packing_by_position_ids_alone(build, keywords, kernel_calls):
    model, ids = fasterattn.convert(build()), torch.arange(4, 16)[None]
    positions = torch.tensor([[*range(5), *range(7)]])
    packed = model(ids, position_ids=positions, **keywords)[0]
    torch.testing.assert_close(packed[:, 5:], model(ids[:, 5:])[0], rtol=0, atol=1e-4)
    assert kernel_calls
    with pytest.raises(ValueError, match="cannot tell whether that is a packed batch"):
        model(ids, position_ids=positions, attention_mask=torch.ones_like(ids), **keywords)
