"""Saves tiny models as checkpoints, and runs `fasterattn compare` on them."""

import argparse
import json

import transformers

from fasterattn.cli import compare

WORDS = ["the", "river", "rose", "over", "post"]


def run(*command_line, mode=("--mode=forward",)):
    """With an empty `mode`, the command may try everything."""
    parser = argparse.ArgumentParser()
    compare.add_arguments(parser)
    return compare.run(parser.parse_args(["--repeats=1", *mode, *map(str, command_line)]))


def report(capsys, *command_line):
    assert run(*command_line, "--json") == 0
    return json.loads(capsys.readouterr().out)


def saved(folder, model, positions=40):
    vocabulary = ["[PAD]", "[SEP]", "[CLS]", "[MASK]", "[UNK]", *WORDS]
    tokenizer = transformers.BertTokenizer({token: n for n, token in enumerate(vocabulary)})
    tokenizer.model_max_length = positions
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder
