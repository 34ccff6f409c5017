"""Find named entities through the transformers pipeline API, on fasterattn."""

import argparse

from transformers import pipeline

import fasterattn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="dslim/bert-base-NER")
parser.add_argument("--text", default="Ada Lovelace wrote to the Royal Society from London.")
arguments = parser.parse_args()

recognise = pipeline("token-classification", arguments.model, aggregation_strategy="first")
fasterattn.convert(recognise.model)

for entity in recognise(arguments.text):
    print(f"{entity['entity_group']:5} {entity['score']:.3f}  {entity['word']}")
