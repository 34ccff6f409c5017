import copy

import pytest
import torch
import transformers
from drop_ins import hub
from drop_ins.agreement import assert_agrees
from drop_ins.padded_batches import counting_rows
from sentence_transformers import SentenceTransformer
from support.rounding import TOLERANCES, head_errors, rounds

import fasterattn
from fasterattn._bench.models.story import story
from fasterattn._core.extension import extension

pytestmark = pytest.mark.download

TEXTS = [
    "Ada Lovelace wrote to the Royal Society from London about a machine that Charles Babbage had "
    "designed. She argued that it could work on music and symbols as well as on numbers.",
    "Trains between Paris and Lyon were stopped by snow.",
]


def load(name, model_class):
    hub.require(name)
    own = model_class.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return fasterattn.convert(copy.deepcopy(own)), own, tokenizer


def logits_at(positions, model):
    model.register_forward_hook(lambda module, inputs, output: output.logits[positions])
    return model


@torch.no_grad()
def test_t5_gives_its_own_summary(kernel_calls):
    ours, own, tokenizer = load("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM)
    inputs = tokenizer([f"summarize: {text}" for text in TEXTS], return_tensors="pt", padding=True)
    summary = ours.generate(**inputs, num_beams=4, max_new_tokens=20)
    assert kernel_calls
    assert torch.equal(summary, own.generate(**inputs, num_beams=4, max_new_tokens=20))
    assert_agrees(logits_at(..., ours), logits_at(..., own), **inputs, decoder_input_ids=summary)


@torch.no_grad()
def test_bert_finds_its_own_entities(kernel_calls):
    ours, own, tokenizer = load("dslim/bert-base-NER", transformers.AutoModelForTokenClassification)

    def entities(model):
        found = transformers.pipeline("ner", model, tokenizer=tokenizer)(TEXTS, batch_size=2)
        return [(entity["word"], entity["entity"]) for text in found for entity in text]

    assert ("London", "B-LOC") in entities(own) == entities(ours)
    assert len(kernel_calls) == 12
    assert entities(fasterattn.convert(ours, unpad=True)) == entities(own)
    assert len(kernel_calls[-1][1].query) == 1
    inputs = tokenizer(TEXTS, return_tensors="pt", padding=True)
    words = inputs["attention_mask"].bool()
    assert_agrees(logits_at(words, ours), logits_at(words, own), **inputs)


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "dslim/bert-base-NER", "openai/whisper-tiny"]
)
@torch.no_grad()
def test_precision_keeps_its_promise_on_every_head_of_a_real_model(name, kernel_calls):
    hub.require(name)
    model = fasterattn.convert(transformers.AutoModel.from_pretrained(name))
    if "whisper" in name:
        model.encoder(torch.randn(1, 80, 300).repeat_interleave(10, 2) / 2)
    else:
        ids = transformers.AutoTokenizer.from_pretrained(name)(story(), verbose=False).input_ids
        model(torch.tensor([ids[:512]]))
    layers = [problem for _, problem in kernel_calls]
    for precision, tolerance in TOLERANCES.items():
        errors = []
        for layer in layers:
            options = {"causal": layer.right == 0, "scale": layer.scale}
            output = fasterattn.attention(*layer[:3], precision=precision, **options)
            errors += head_errors(output, fasterattn.attention(*layer[:3], **options))
        assert torch.cat(errors).max() <= tolerance
        if rounds(extension.instruction_set(), precision):
            assert (torch.cat(errors) > 0).float().mean() > 0.9


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
@pytest.mark.parametrize("unpad", [False, True])
def test_sentence_transformers_gives_its_own_embeddings(name, unpad, kernel_calls):
    hub.require(name := f"sentence-transformers/{name}")
    model = SentenceTransformer(name)
    expected = model.encode(TEXTS, convert_to_tensor=True)
    with counting_rows(fasterattn.convert(model, unpad=unpad)) as rows:
        torch.testing.assert_close(model.encode(TEXTS, convert_to_tensor=True), expected)
    lengths = [len(ids) for ids in model.tokenizer(TEXTS).input_ids]
    assert kernel_calls and set(rows) == {sum(lengths) if unpad else 2 * max(lengths)}
