"""Embed a file of texts, one on each line, with no work spent on padding."""

import argparse
import sys
import time
from pathlib import Path

from sentence_transformers import SentenceTransformer

import fasterattn

SAMPLE = [
    "The ferry is late.",
    "After three days of rain the river rose over the landing, and no boat crossed until Sunday.",
    "Our boat has been delayed.",
    "Bake the loaf for forty minutes.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", type=Path, help="UTF-8 (default: four sample texts)")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
arguments = parser.parse_args()

try:
    lines = arguments.file.read_text("utf-8-sig").split("\n") if arguments.file else SAMPLE
except (OSError, UnicodeDecodeError) as error:
    parser.error(f"cannot read {arguments.file} as UTF-8 text: {error}")
texts = [line.strip() for line in lines if line.strip()]
if len(texts) < 2 or any("\0" in text for text in texts):
    parser.error(f"{arguments.file} must be UTF-8 text with at least two lines")

model = fasterattn.convert(SentenceTransformer(arguments.model), unpad=True)
start = time.perf_counter()
embeddings = model.encode(texts, convert_to_tensor=True, normalize_embeddings=True)
print(f"{len(texts)} embeddings of {embeddings.shape[1]} in {time.perf_counter() - start:.2f} s")

sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack the texts' letters
nearest = int((embeddings[1:] @ embeddings[0]).argmax()) + 1
print(f"nearest to {texts[0]!r}: {texts[nearest]!r}")
