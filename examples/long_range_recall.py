"""Train a plain RNN, an RNN with attention and a self-attention network on long-range recall.

Each sequence is noise with one signal token somewhere in its first quarter, and the task is to name
that token at the end. A plain RNN must carry it through every step; attention looks it up.
"""

import torch
from torch import Tensor, nn

import fasterattn
from fasterattn.layers import EncoderLayer

SIGNALS, NOISES, LENGTH, WIDTH, STEPS = 8, 8, 80, 32, 200


class PlainRNN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn = nn.RNN(WIDTH, WIDTH, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.rnn(x)[0][:, -1]


class AttentiveRNN(PlainRNN):
    """Its last state is one query over the earlier states."""

    def __init__(self) -> None:
        super().__init__()
        self.to_query = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        states = self.rnn(x)[0]
        last, earlier = states[:, -1:], states[:, :-1]
        return fasterattn.attention(self.to_query(last), earlier, earlier)[:, 0]


class SelfAttentionNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = EncoderLayer(WIDTH, 2, WIDTH, dropout=0.0)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)[:, -1]


def batch(size: int) -> tuple[Tensor, Tensor]:
    tokens, signal = (
        SIGNALS + torch.randint(NOISES, (size, LENGTH)),
        torch.randint(SIGNALS, (size,)),
    )
    tokens[torch.arange(size), torch.randint(LENGTH // 4, (size,))] = signal
    return tokens, signal


torch.manual_seed(0)
models = {
    name: nn.Sequential(nn.Embedding(SIGNALS + NOISES, WIDTH), body(), nn.Linear(WIDTH, SIGNALS))
    for name, body in (
        ("plain RNN", PlainRNN),
        ("RNN + attention", AttentiveRNN),
        ("self-attention", SelfAttentionNetwork),
    )
}
optimisers = [torch.optim.Adam(model.parameters(), 5e-3) for model in models.values()]
test_tokens, test_signal = batch(500)

print(f"Accuracy on new sequences of {LENGTH} tokens; chance is {1 / SIGNALS:.1%}.")
print("step" + "".join(f"{name:>18}" for name in models))
for step in range(1, STEPS + 1):
    tokens, signal = batch(32)
    for model, optimiser in zip(models.values(), optimisers, strict=True):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(tokens), signal).backward()
        optimiser.step()
    if step % 40 == 0:
        with torch.no_grad():
            hits = [model(test_tokens).argmax(1) == test_signal for model in models.values()]
        print(f"{step:4}" + "".join(f"{hit.float().mean():18.1%}" for hit in hits))
