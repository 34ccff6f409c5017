"""JSON that every parser opens."""

import json
from typing import Any


def to_json(content: Any, indent: int | None = None) -> str:
    """NaN and the infinities, which JSON lacks, become null."""
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=indent)
