"""How far a model's predictions move under an approximate attention."""

from torch import Tensor
from torch.nn.functional import kl_div


def kl_by_row(logits: Tensor, exact: Tensor) -> Tensor:
    """KL(exact || logits) over the last axis, in nats. float32 would not resolve 1e-7."""
    found, expected = (x.double().log_softmax(-1) for x in (logits, exact))
    terms = kl_div(found, expected, reduction="none", log_target=True)
    return terms.masked_fill(expected.isneginf(), 0).sum(-1)
