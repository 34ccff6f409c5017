"""Plot two heads of a real model's attention, dense beside top-k."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

import fasterattn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
parser.add_argument("--text", default="The ticket cost $5, and the ferry took it across the river.")
parser.add_argument("--layer", type=int, default=0)
parser.add_argument("--top-k", type=int, default=4)
parser.add_argument("--output", type=Path, help="default: attention.png, or the next free name")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModel.from_pretrained(arguments.model)
inputs = tokenizer(arguments.text, return_tensors="pt")
tokens = [tokenizer.decode(token) for token in inputs["input_ids"][0]]

weights = {}
for title, top_k in (("dense", None), (f"top-{arguments.top_k}", arguments.top_k)):
    with torch.no_grad():
        output = fasterattn.convert(model, top_k=top_k)(**inputs, output_attentions=True)
    weights[title] = output.attentions[arguments.layer][0, :2]

path, copies = arguments.output or Path("attention.png"), 1
while arguments.output is None and path.exists():
    copies += 1
    path = Path(f"attention-{copies}.png")
fasterattn.plot.attention_map(weights, tokens).savefig(path, dpi=150)
print(f"saved {path}")
