"""Train a small encoder-decoder to reverse strings of digits, dense and top-k, and decode."""

import torch
from torch import Tensor, nn

from fasterattn.layers import DecoderLayer, EncoderLayer, positional_encoding

DIGITS, LENGTH, WIDTH, STEPS = 10, 12, 48, 300
START = DIGITS  # the decoder's first input


class Reverser(nn.Module):
    def __init__(self, top_k: int | None) -> None:
        super().__init__()
        self.embedding = nn.Embedding(DIGITS + 1, WIDTH)
        self.register_buffer("positions", positional_encoding(LENGTH, WIDTH))
        self.encoder = EncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, top_k=top_k)
        self.decoder = DecoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, top_k=top_k, causal=True)
        self.head = nn.Linear(WIDTH, DIGITS)
        nn.init.normal_(self.embedding.weight, std=0.3)  # or the digits drown the positions

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens) + self.positions[: tokens.shape[1]]

    def forward(self, source: Tensor, written: Tensor) -> Tensor:
        """Logits for each digit of `written`, given those before it, and for the next one."""
        memory = self.encoder(self.embed(source))
        shifted = nn.functional.pad(written, (1, 0), value=START)
        return self.head(self.decoder(self.embed(shifted), memory))

    @torch.no_grad()
    def decode(self, source: Tensor) -> Tensor:
        written = source[:, :0]
        for _ in range(LENGTH):
            written = torch.cat([written, self(source, written)[:, -1:].argmax(-1)], 1)
        return written


def train(model: Reverser) -> None:
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=STEPS)
    for _ in range(STEPS):
        source = torch.randint(DIGITS, (32, LENGTH))
        target = source.flip(1)
        loss = nn.functional.cross_entropy(model(source, target[:, :-1]).mT, target)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()


for name, top_k in (("dense", None), ("top-4", 4)):
    torch.manual_seed(0)
    model = Reverser(top_k)
    train(model)
    source = torch.randint(DIGITS, (500, LENGTH))
    decoded = model.eval().decode(source)
    accuracy = (decoded == source.flip(1)).all(1).float().mean()
    given, answer = ("".join(map(str, rows[0].tolist())) for rows in (source, decoded))
    print(f"{name}: {accuracy:.1%} of new strings reversed exactly, such as {given} -> {answer}")
