"""Reads what `fasterattn bench --json` wrote, in this release or an earlier one."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

FORMAT_VERSION = 1
Record = Mapping[str, Any]


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_shape(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 4 and all(map(_is_count, value))


def _is_time(value: Any) -> bool:
    """None is a contender that was not timed."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return value is None or (is_number and 0 < value < math.inf)


def _is_share(value: Any) -> bool:
    return value == 0 or _is_time(value)


_OPTIONAL = dict.fromkeys(("noise", "load"), (_is_share, "a number from 0"))
_REQUIRED = {
    "family": (_is_text, "a name"),
    "shape": (_is_shape, "four positive whole numbers"),
    "keys": (_is_count, "a positive whole number"),
    "dtype": (_is_text, "a name"),
    "contender": (_is_text, "a name"),
    "seconds": (_is_time, "a positive number"),
}


class Run(NamedTuple):
    environment: Mapping[str, Any]
    records: list[Record]  # those that were timed; there is at least one


def read(results: str | os.PathLike[str] | Mapping[str, Any]) -> Run:
    """From a file's path, or its loaded content. Raises ValueError if that is anything else."""
    name = "results"
    content: Any = results
    if isinstance(results, str | os.PathLike):
        name = os.fspath(results)
        try:
            content = json.loads(Path(name).read_bytes())  # from bytes, it also reads UTF-16
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} is not JSON: {error}") from None
    if not isinstance(content, Mapping) or not isinstance(content.get("results"), list):
        raise ValueError(f"{name} is not what `fasterattn bench --json` writes: no list of results")
    if content.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"{name} has format_version {content.get('format_version')!r}, expected "
            f"{FORMAT_VERSION}"
        )
    records = content["results"]
    if "rehearsal" in content:
        records = [_from_gpu_script(record) for record in records]
    for index, record in enumerate(records):
        _check(record, f"result {index} of {name}")
    timed = [record for record in records if record["seconds"] is not None]
    if not timed:
        raise ValueError(f"{name} holds no measurements")
    environment = content.get("environment")
    return Run(environment if isinstance(environment, Mapping) else {}, timed)


def _check(record: Any, name: str) -> None:
    if missing := [f for f in _REQUIRED if not isinstance(record, Mapping) or f not in record]:
        raise ValueError(f"{name} lacks {', '.join(missing)}")
    for field, (fits, expected) in (_REQUIRED | _OPTIONAL).items():
        if not fits(record.get(field)):
            raise ValueError(f"{name} has {field} {record[field]!r}, expected {expected}")


def _from_gpu_script(record: Any) -> Any:
    """The GPU script of 0.1.0 left out what all its cases shared, and named the pass apart."""
    if not isinstance(record, Mapping) or not {"family", "pass", "shape"} <= record.keys():
        return record
    batch, _, queries, _ = record["shape"]
    tokens = batch * queries if queries == record.get("keys") else None
    shared = {"dtype": "bfloat16", "device": "cuda", "fixed_tokens": tokens}
    return {**record, **shared, "family": f"{record['family']} {record['pass']}"}
