"""The texts that a model reads if it is given none."""

import re
from importlib import resources


def story() -> str:
    return (resources.files(__package__) / "story.txt").read_text("utf-8").strip()


def story_sentences() -> list[str]:
    return re.split(r"(?<=[.!?])\s+", story())


def long_text() -> str:
    """A chapter of Python's reference manual, which comes with Python. The story would have to
    repeat at 4,096 tokens, and a model that copies it says nothing about quality."""
    from pydoc_data.topics import topics

    return " ".join(topics["specialnames"].split())
