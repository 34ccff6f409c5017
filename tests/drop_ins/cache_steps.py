"""Calls of `flash_attn_with_kvcache` on three sequences, each with what it should do."""

import math

import torch
from drop_ins.flash_definition import attend_each, rotate
from support.caches import in_pages

from fasterattn.flash_attn import flash_attn_with_kvcache

LENGTHS, SLOTS, ROWS = [31, 0, 70], 96, [3, 0, 1]
LAYOUTS = ["rows", "indexed", "padded", "indexed padded", "paged", "paged padded"]
_TABLES = ("rotary_cos", "rotary_sin")
SCORE_OPTIONS = ("softmax_scale", "causal", "window_size", "softcap", "alibi_slopes", "top_k")


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def stored(sequences, layout, room):
    """A cache with NaN in its unused slots, and the arguments that describe it."""
    firsts = [17, 4, 0] if "padded" in layout else [0, 0, 0]
    described = {"cache_seqlens": ints(*firsts) + ints(*map(len, sequences))}
    if "padded" in layout:
        described["cache_leftpad"] = ints(*firsts)
    if "paged" in layout:
        cache, table = in_pages(sequences, 16, firsts=firsts, room=room)
        return cache, described | {"block_table": table}
    rows = ROWS if "indexed" in layout else range(3)
    cache = sequences[0].new_full((4, SLOTS, *sequences[0].shape[1:]), math.nan)
    for row, first, keys in zip(rows, firsts, sequences, strict=True):
        cache[row, first : first + len(keys)] = keys
    return cache, described | ({"cache_batch_idx": ints(*rows)} if "indexed" in layout else {})


def rotary_tables(pairs, dtype=torch.float64):
    angles = 6 * torch.rand(SLOTS, pairs)
    return {"rotary_cos": angles.cos().to(dtype), "rotary_sin": angles.sin().to(dtype)}


class Step:
    """The arguments of one call, and what it should return and leave in the caches."""

    def __init__(self, layout="paged", queries=2, new=2, dtype=torch.float64, **options):
        self.layout = layout
        self.keys, self.values = ([torch.randn(n, 2, 8).to(dtype) for n in LENGTHS] for _ in "kv")
        (k_cache, described), (v_cache, _) = (
            stored(x, layout, new) for x in (self.keys, self.values)
        )
        q = torch.randn(3, queries, 4, 8).to(dtype)
        self.given = {"q": q, "k_cache": k_cache, "v_cache": v_cache} | described | options
        if new:
            self.given |= {name: torch.randn(3, new, 2, 8).to(dtype) for name in "kv"}

    def run(self, function=flash_attn_with_kvcache, **changes):
        return function(**self.given | changes)

    def caches(self):
        return [self.given[name].clone() for name in ("k_cache", "v_cache")]

    def operands(self):
        """Each sequence's queries, keys and values, after the append."""
        given = self.given
        if "k" not in given:
            return given["q"], self.keys, self.values
        qs, ks = list(given["q"]), list(given["k"])
        if "rotary_cos" in given:
            moves = given.get("causal") or given.get("window_size", (-1, -1)) != (-1, -1)
            tables, style = (
                (given["rotary_cos"], given["rotary_sin"]),
                given.get("rotary_interleaved", True),
            )
            for n, start in enumerate(given["cache_seqlens"].tolist()):
                qs[n] = rotate(qs[n], *tables, start + moves * torch.arange(len(qs[n])), style)
                ks[n] = rotate(ks[n], *tables, start + torch.arange(len(ks[n])), style)
        pairs = (self.keys, ks), (self.values, given["v"])
        return qs, *([torch.cat(x) for x in zip(*pair, strict=True)] for pair in pairs)

    def expected(self, dtype=torch.float64):
        options = {name: self.given[name] for name in SCORE_OPTIONS if name in self.given}
        operands = [[x.to(dtype) for x in each] for each in self.operands()]
        return tuple(torch.stack(x) for x in attend_each(*operands, **options))

    def assert_caches_are_right(self):
        expected = [stored(x, self.layout, 0)[0] for x in self.operands()[1:]]
        torch.testing.assert_close(self.caches(), expected, equal_nan=True)

    def check(self, function=flash_attn_with_kvcache):
        lengths = self.given["cache_seqlens"].clone()
        results = self.run(function, return_softmax_lse=True)
        torch.testing.assert_close(results, self.expected(self.given["q"].dtype))
        assert all(x.is_contiguous() for x in results)
        assert torch.equal(self.given["cache_seqlens"], lengths)
        self.assert_caches_are_right()


def with_entry(tensor, place, value):
    changed = tensor.to(torch.int32 if value < 2**31 else torch.int64, copy=True)
    changed[place] = value
    return changed


# Each spoils the last sequence: the layout, the argument, the place in it, the value, the error.
BAD_VALUES = {
    "page": ("paged", "block_table", (2, 4), 17, r"\[2, 4\] is 17, but the cache has 17 pages"),
    "negative page": ("paged", "block_table", (2, 4), -1, r"\[2, 4\] is -1"),
    "page past int32": ("paged", "block_table", (2, 4), 2**32, "is 4294967296"),
    "row": ("indexed", "cache_batch_idx", 2, 4, r"\[2\] is 4, but the cache has 4 rows"),
    "negative row": ("indexed", "cache_batch_idx", 2, -1, r"\[2\] is -1"),
    "past the row": ("rows", "cache_seqlens", 2, 95, "95 keys, and k appends 2, .* room for 96"),
    "past the table": ("paged", "cache_seqlens", 2, 79, "a row of block_table has room for 80"),
    "largest int32": ("rows", "cache_seqlens", 2, 2**31 - 1, "a row of k_cache has room for 96"),
    "negative length": ("rows", "cache_seqlens", 2, -1, "gives sequence 2 -1 keys"),
    "padding past the end": ("padded", "cache_leftpad", 2, 71, r"\[2\] is 71"),
    "negative padding": ("padded", "cache_leftpad", 2, -1, r"\[2\] is -1"),
}


def assert_spoils_its_sequence_alone(
    name, sequences, function=flash_attn_with_kvcache, dtype=torch.float64
):
    """Where no value may be read: the last of `sequences` appends nothing, and gives NaN."""
    if name in BAD_VALUES:
        layout, argument, place, value, _ = BAD_VALUES[name]
        step = Step(layout, dtype=dtype)
        given = step.given | {argument: with_entry(step.given[argument], place, value)}
    else:
        step = Step("rows", dtype=dtype, **rotary_tables(4))
        given = step.given | {name: step.given[name][:71] for name in _TABLES}
    expected, (_, *appended) = step.expected()[0][sequences], step.operands()
    expected[-1] = math.nan
    whole = ("k_cache", "v_cache", *_TABLES)
    output = function(**{n: x if n in whole else x[sequences] for n, x in given.items()})
    torch.testing.assert_close(output, expected.to(dtype), equal_nan=True)
    for cache, old, new in zip(step.caches(), (step.keys, step.values), appended, strict=True):
        kept = [*(new if sequences.start is None else old)[:2], old[2]]
        torch.testing.assert_close(cache, stored(kept, step.layout, 0)[0], equal_nan=True)
