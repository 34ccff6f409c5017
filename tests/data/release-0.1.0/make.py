"""Made the files beside it, with fasterattn 0.1.0, torch 2.13.0 and transformers 5.27.1.

They stand for files that users hold, so they are never made again with later code.

    PYTHONPATH=CHECKOUT_OF_0.1.0 python make.py FOLDER
"""

import sys
from pathlib import Path

import torch
import transformers

import fasterattn
from fasterattn import SparseMask, layers

WIDTH, HEADS, LENGTH = 8, 2, 9


def tokens(length=LENGTH):
    return torch.randn(2, length, WIDTH)


def models(top_k):
    """Each name, with its model and the keywords of a call."""
    padding = torch.arange(LENGTH) >= torch.tensor([[LENGTH], [6]])
    transformer = torch.nn.Transformer(WIDTH, HEADS, 1, 1, 8, batch_first=True)
    call = {"src": tokens(), "tgt": tokens(5), "src_key_padding_mask": padding}
    yield "torch-nn", fasterattn.convert(transformer, top_k=top_k), call

    module = fasterattn.nn.MultiheadAttention(WIDTH, HEADS, batch_first=True, top_k=top_k)
    yield "nn", module, {"query": tokens(5), "key": tokens(), "value": tokens()}

    encoder = layers.EncoderLayer(WIDTH, HEADS, 8, top_k=top_k)
    yield "encoder-layer", encoder, {"x": tokens(), "mask": SparseMask.longformer(LENGTH, 3)}

    decoder = layers.DecoderLayer(WIDTH, HEADS, 8, top_k=top_k, causal=True, backend="cpu")
    call = {"x": tokens(5), "encoder_output": tokens(), "src_mask": ~padding[:, None]}
    yield "decoder-layer", decoder, call

    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=WIDTH, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=HEADS, num_key_value_heads=1, initializer_range=0.5,
    )  # fmt: skip
    llama = fasterattn.convert(transformers.LlamaForCausalLM(config), top_k=top_k)
    call = {"input_ids": torch.randint(16, (2, LENGTH)), "attention_mask": (~padding).long()}
    yield "huggingface", llama, call


class EveryOperatorArgument(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse = SparseMask.longformer(LENGTH, 2, [0])

    def forward(self, query, key, value, bias, sinks):
        slopes, starts = torch.tensor([0.25, 0.125]), torch.tensor([0, 4, LENGTH])
        packed = [x[0].transpose(0, 1) for x in (query, key, value)]
        return (
            fasterattn.attention(query, key, value),
            *fasterattn.attention(
                query, key, value, mask=key[:, :, None, :, 0] > -1, bias=bias, sinks=sinks,
                alibi_slopes=slopes, window=(5, 1), query_offset=1, top_k=4, scale=0.5,
                softcap=8.0, return_lse=True,
            ),
            fasterattn.attention(query, key, value, mask=self.sparse, dropout_p=0.25),
            fasterattn.varlen_attention(
                *packed, starts, starts, max_seqlen_q=5, max_seqlen_k=6, causal=True
            ),
            fasterattn.attention_weights(query, key, causal=True, top_k=3),
        )  # fmt: skip


def save_models(folder):
    for suffix, top_k in (("", None), ("-top-k", 3)):
        for name, model, call in models(top_k):
            with torch.no_grad():
                output = model.eval()(**call)
            output = output if isinstance(output, torch.Tensor) else output[0]
            saved = {"model": model, "call": call, "output": output}
            torch.save(saved, folder / f"model-{name}{suffix}.pt")


def save_mask(folder):
    mask = SparseMask.longformer(200, 70, [3])  # has full, partial and empty tiles
    inputs = torch.randn(3, 1, 1, 200, 2).unbind()
    output = fasterattn.attention(*inputs, mask=mask)
    torch.save({"mask": mask, "inputs": inputs, "output": output}, folder / "sparse-mask.pt")


def save_functions(folder):
    functions = {name: getattr(fasterattn, name) for name in fasterattn.__all__ if name != "layers"}
    for module in ("layers", "nn", "huggingface", "plot"):
        names = getattr(fasterattn, module).__all__
        functions |= {f"{module}.{n}": getattr(getattr(fasterattn, module), n) for n in names}
    name = "sequence_parallel_attention"
    functions[f"distributed.{name}"] = getattr(fasterattn.distributed, name)
    torch.save(functions, folder / "public-names.pt")


def save_program(folder, dtype):
    shapes = (2, HEADS, LENGTH, 8), (2, 1, LENGTH, 8), (2, 1, LENGTH, 8), (LENGTH, LENGTH), (HEADS,)
    inputs = tuple(torch.randn(shape).to(getattr(torch, dtype)) for shape in shapes)
    program = torch.export.export(EveryOperatorArgument(), inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, folder / f"program-{dtype}.pt2")

    leaves = [x.clone().requires_grad_() for x in inputs]
    loaded = torch.export.load(folder / f"program-{dtype}.pt2").module()
    torch.manual_seed(1)
    outputs = loaded(*leaves)
    output_grads = [torch.randn_like(output) for output in outputs]
    saved = {
        "inputs": inputs,
        "outputs": [output.detach() for output in outputs],
        "output_grads": output_grads,
        "grads": torch.autograd.grad(outputs, leaves, output_grads),
    }
    torch.save(saved, folder / f"program-{dtype}-results.pt")


def save_schemas(folder):
    names = "attention", "attention_backward", "weights"
    schemas = [str(getattr(torch.ops.fasterattn, name).default._schema) for name in names]
    (folder / "schemas.txt").write_text("\n".join(schemas) + "\n")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    save_models(folder)
    save_mask(folder)
    save_functions(folder)
    save_program(folder, "float32")
    save_program(folder, "bfloat16")
    save_schemas(folder)
