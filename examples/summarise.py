"""Summarise a paragraph with T5 and four beams, on the model's own attention and on fasterattn."""

import argparse

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import fasterattn

PARAGRAPH = (
    "The town council voted on Tuesday to rebuild the old river bridge, which was closed last "
    "winter after engineers found cracks in two of its arches. The work will take eighteen months "
    "and cost about four million pounds. Until it is finished, a free ferry will carry people "
    "and bicycles across the river every twenty minutes, while cars must use the bypass. Shop "
    "owners on the east bank, who say that trade has fallen by a third, welcomed the decision."
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="google-t5/t5-small")
parser.add_argument("--text", default=PARAGRAPH)
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForSeq2SeqLM.from_pretrained(arguments.model)
inputs = tokenizer("summarize: " + arguments.text, return_tensors="pt")


def summary() -> str:
    tokens = model.generate(**inputs, num_beams=4, max_new_tokens=60)
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


print("own attention:", summary())
fasterattn.convert(model)
print("fasterattn:   ", summary())
