"""Bad arguments get an error that names them, before anything reaches a kernel."""

import math

import pytest
import torch
from support.inputs import offsets, operands

import fasterattn
from fasterattn import SparseMask

zeros = torch.zeros

BAD_INDICES = [
    ({"indices": [[0]] * 5}, TypeError, "indices must be a tensor, got list"),
    ({"indices": zeros(5, 1)}, TypeError, "indices must be int32 or int64, got torch.float32"),
    ({"indices": zeros(5, 7).bool()}, TypeError, "indices must be int32 or int64, got torch.bool"),
    ({"indices": zeros(5, 1).short()}, TypeError, "indices must be int32 or int64, got .*int16"),
    ({"indices": zeros(5, 1, device="meta").int()}, ValueError, "indices is on meta.*cpu"),
    ({"indices": zeros(5).int()}, ValueError, r"indices has shape \[5\], .*heads, 5, n\]"),
    ({"indices": zeros(1, 1).int()}, ValueError, r"indices has shape \[1, 1\]"),
    ({"indices": zeros(2, 5, 1).int()}, ValueError, r"indices has shape \[2, 5, 1\].*4 or 1 heads"),
    ({"indices": zeros(3, 4, 5, 1).int()}, ValueError, r"indices has shape.*broadcast to \[2\]"),
    ({"indices": zeros(1, 2, 4, 5, 1).int()}, ValueError, r"indices has shape \[1, 2, 4, 5, 1\]"),
    ({"index_block_size": 2}, ValueError, "index_block_size is 2, but there are no indices"),
    *(
        ({"indices": zeros(5, 1).int(), "index_block_size": size}, error, message)
        for size, error, message in [
            (0, ValueError, "index_block_size must be at least 1, got 0"),
            (1.0, TypeError, "index_block_size must be an int, got 1.0"),
            (True, TypeError, "index_block_size must be an int, got True"),
            (None, TypeError, "index_block_size must be an int, got None"),
        ]
    ),
]

BAD = [
    *BAD_INDICES,
    ({"query": [1.0]}, TypeError, "query must be a tensor, got list"),
    ({"value": None}, TypeError, "value must be a tensor, got NoneType"),
    ({"query": zeros(8)}, ValueError, r"query has shape \[8\]"),
    ({"query": zeros(2, 4, 5, 8).long()}, TypeError, "query must be float32.*int64"),
    ({"key": zeros(2, 4, 7, 8).double()}, TypeError, "key is torch.float64.*float32"),
    ({"value": zeros(2, 4, 7, 8).double()}, TypeError, "value is torch.float64.*float32"),
    ({"key": zeros(2, 4, 7, 8, device="meta")}, ValueError, "key is on meta.*cpu"),
    ({"key": zeros(2, 4, 7, 8).to_sparse()}, TypeError, "key must be an ordinary strided"),
    ({"key": zeros(2, 4, 7, 9)}, ValueError, "key has 9 features.*8"),
    ({"value": zeros(2, 4, 6, 8)}, ValueError, "value has length 6.*7"),
    ({"value": zeros(2, 4, 1, 8)}, ValueError, "value has length 1.*7"),
    ({"key": zeros(3, 4, 7, 8)}, ValueError, r"key \[3, 4, 7, 8\].*do not match"),
    ({"key": zeros(2, 2, 7, 8)}, ValueError, "do not match"),
    ({"key": zeros(2, 3, 7, 8), "value": zeros(2, 3, 7, 8)}, ValueError, "do not match"),
    ({"key": zeros(2, 0, 7, 8), "value": zeros(2, 0, 7, 8)}, ValueError, "do not match"),
    (
        {"query": zeros(4, 5, 8), "key": zeros(2, 7, 8), "value": zeros(2, 7, 8)},
        ValueError,
        "rank 4",
    ),
    ({"mask": zeros(5, 7)}, TypeError, "mask must be bool.*bias"),
    ({"mask": zeros(5, 6).bool()}, ValueError, r"mask has shape \[5, 6\].*\[2, 4, 5, 7\]"),
    ({"mask": zeros(3, 2, 4, 5, 7).bool()}, ValueError, "mask has shape"),
    ({"mask": zeros(5, 7, device="meta").bool()}, ValueError, "mask is on meta"),
    ({"mask": SparseMask.documents([7])}, ValueError, "mask is a SparseMask for 7 queries"),
    ({"mask": SparseMask.from_dense(zeros(3, 5, 7).bool())}, ValueError, "mask has shape"),
    ({"mask": SparseMask.from_dense(zeros(5, 7).bool()).to("meta")}, ValueError, "mask is on meta"),
    ({"bias": zeros(5, 7).bool()}, TypeError, "bias must be float32.*as mask"),
    ({"bias": zeros(2, 5, 7)}, ValueError, "bias has shape"),
    ({"bias": 1.0}, TypeError, "bias must be a tensor"),
    ({"causal": True}, ValueError, "query_offset must be given.*pass 0.*S-L = 2"),
    ({"window": (1, None)}, ValueError, "query_offset must be given"),
    ({"alibi_slopes": zeros(4)}, ValueError, "query_offset must be given"),
    ({"causal": zeros(5, 7)}, TypeError, "causal must be True or False"),
    ({"window": 3}, TypeError, "window must be a pair"),
    ({"window": (-1, 0)}, ValueError, "window's left side.*at least 0, got -1"),
    ({"window": (0, 1.5)}, TypeError, "window's right side.*an int"),
    ({"query_offset": 1.0}, TypeError, "query_offset must be an int"),
    ({"query_offset": 2**70}, ValueError, "query_offset must be at most"),
    ({"top_k": 0}, ValueError, "top_k must be at least 1, got 0"),
    ({"top_k": 1.5}, TypeError, "top_k must be an int, got 1.5"),
    ({"top_k": True}, TypeError, "top_k must be an int, got True"),
    ({"scale": math.nan}, ValueError, "scale must be finite"),
    ({"scale": "1"}, TypeError, "scale must be a number"),
    ({"scale": torch.ones((), requires_grad=True)}, TypeError, "scale must be a number"),
    ({"scale": zeros(4)}, TypeError, r"scale must be a number, got torch.float32 of shape \[4\]"),
    ({"scale": torch.tensor(1j)}, TypeError, "scale must be a number, got torch.complex64"),
    ({"scale": torch.tensor(math.inf)}, ValueError, "scale must be finite, got inf"),
    ({"scale": zeros((), device="meta")}, ValueError, "scale is a meta tensor"),
    ({"top_k": torch.tensor(2.0)}, TypeError, "top_k must be an int, got torch.float32"),
    ({"top_k": torch.tensor(True)}, TypeError, "top_k must be an int, got torch.bool"),
    ({"top_k": torch.tensor(-1)}, ValueError, "top_k must be at least 1, got -1"),
    ({"dropout_p": zeros(2)}, TypeError, "dropout_p must be a number, got torch.float32"),
    ({"causal": torch.tensor(1)}, TypeError, "causal must be True or False, got torch.int64"),
    ({"softcap": 0}, ValueError, "softcap must be positive"),
    ({"softcap": math.inf}, ValueError, "softcap must be finite"),
    ({"sinks": zeros(2)}, ValueError, r"sinks has shape \[2\].*\[4\]"),
    ({"sinks": zeros(4).long()}, TypeError, "sinks must be float32"),
    (
        {"alibi_slopes": zeros(4, requires_grad=True)},
        ValueError,
        "alibi_slopes requires a gradient",
    ),
    ({"dropout_p": 1.1}, ValueError, "dropout_p must be between 0 and 1"),
    ({"dropout_p": -0.1}, ValueError, "dropout_p must be between 0 and 1"),
    ({"dropout_p": None}, TypeError, "dropout_p must be a number"),
    ({"return_lse": "no"}, TypeError, "return_lse must be True or False"),
    ({"backend": "cuda"}, ValueError, "backend must be one of.*'cuda'"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_attention(change, error, message, kernel_calls):
    query, key, value = operands(5, 7, batch=2, heads=4, size=8)
    with pytest.raises(error, match=message):
        fasterattn.attention(**{"query": query, "key": key, "value": value} | change)
    assert kernel_calls == []


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": zeros(1, 9, 2, 8)}, ValueError, r"query has shape.*\[tokens, heads, features\]"),
        ({"cu_seqlens_q": [0, 4, 9]}, TypeError, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_q": offsets(4, 5).float()}, TypeError, "cu_seqlens_q must be int32"),
        ({"cu_seqlens_k": offsets(9)}, ValueError, "cu_seqlens_k has 2 offsets"),
        ({"cu_seqlens_k": zeros(0).int()}, ValueError, "cu_seqlens_k has shape"),
        ({"cu_seqlens_q": offsets(4, -1)}, ValueError, "cu_seqlens_q must not decrease.*4 then 3"),
        ({"cu_seqlens_k": offsets(4, 6)}, ValueError, "cu_seqlens_k ends at 10, past the 9"),
        ({"cu_seqlens_k": offsets(4, 4) + 1}, ValueError, "cu_seqlens_k must start at 0"),
        (
            {"cu_seqlens_k": torch.tensor([0, 2**63 - 1, -(2**63) + 5])},
            ValueError,
            "cu_seqlens_k must not decrease",
        ),
        ({"max_seqlen_q": 4}, ValueError, "max_seqlen_q is 4.*5 tokens"),
    ],
)
def test_varlen_attention(change, error, message, backend):
    given = dict.fromkeys(["query", "key", "value"], zeros(9, 2, 8))
    given |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], offsets(4, 5))
    with pytest.raises(error, match=message):
        fasterattn.varlen_attention(**given | change, backend=backend)


@pytest.mark.parametrize(
    ("rows", "error"),
    [
        ([5], IndexError),
        ([-6], IndexError),
        ([0.5], TypeError),
        ([True], TypeError),
        ("a", TypeError),
        (slice(0.5, 2), TypeError),
        (slice(0, 2, 0), TypeError),
    ],
    ids=str,
)
def test_rows(rows, error):
    with pytest.raises(error, match="rows"):
        fasterattn.attention_weights(*operands(5)[:2], rows=rows)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"top_k": None}, TypeError, "top_k must be an int, got None"),
        ({"top_k": 0}, ValueError, "top_k must be at least 1"),
        ({"top_k": 2.0}, TypeError, "top_k must be an int"),
        ({"top_k": 2**31}, ValueError, "top_k sizes the result"),
        ({"top_k": torch.tensor(2**40)}, ValueError, "top_k sizes the result"),
        ({"key": zeros(2, 4, 7, 9)}, ValueError, "key has 9 features"),
        ({"key": zeros(2, 4, 7, 8).double()}, TypeError, "key is torch.float64"),
        ({"key": zeros(2, 4, 7, 8, device="meta")}, ValueError, "key is on meta"),
        ({"causal": True}, ValueError, "query_offset must be given"),
        *BAD_INDICES,
    ],
)
def test_top_k_indices(change, error, message):
    query, key, _ = operands(5, 7, batch=2, heads=4, size=8)
    with pytest.raises(error, match=message):
        fasterattn.top_k_indices(**{"query": query, "key": key, "top_k": 2} | change)


@pytest.mark.parametrize(
    ("inputs", "message"), [({"dtype": torch.float64}, "float64"), ({"size": 257}, "head sizes")]
)
def test_a_named_backend_runs_or_raises(inputs, message):
    with pytest.raises(ValueError, match=f'backend="triton" has no kernel for {message}'):
        fasterattn.attention(*operands(3, **inputs), backend="triton")


def test_a_tensor_whose_storage_was_freed():
    query, key, value = operands(5)
    key.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match="memory|not allocated"):
        fasterattn.attention(query, key, value)


@pytest.mark.parametrize("keyword", fasterattn.attention.__kwdefaults__)
def test_no_keyword_escapes_its_check_in_a_call_with_no_other(keyword):
    with pytest.raises((TypeError, ValueError), match=keyword):
        fasterattn.attention(*operands(3), **{keyword: object()})


def test_an_integer_mask_is_told_to_become_bool():
    with pytest.raises(TypeError, match=r"call \.bool\(\) on a mask of 0 and 1"):
        fasterattn.attention(*torch.randn(3, 5, 8), mask=torch.ones(5, 5, dtype=torch.int64))
