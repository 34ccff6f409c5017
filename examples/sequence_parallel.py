"""Causal top-k attention over a sequence that is split among processes, checked against one.

    torchrun --nproc-per-node 2 examples/sequence_parallel.py

Run by plain `python`, it starts two processes on this machine itself.
"""

import os
import subprocess
import sys

import torch
import torch.distributed as dist

import fasterattn

LENGTH, HEADS_PER_RANK, FEATURES = 2048, 2, 64

if "RANK" not in os.environ:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    sys.exit(subprocess.call([*torchrun, *loopback, __file__]))

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
if on_gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if on_gpus else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

# Every rank makes the whole sequence here, but only to check its own slice of the result.
torch.manual_seed(0)
whole = torch.randn(3, 1, HEADS_PER_RANK * ranks, LENGTH, FEATURES).to("cuda" if on_gpus else "cpu")
mine = whole.tensor_split(ranks, -2)[rank].clone().requires_grad_()

output = fasterattn.distributed.sequence_parallel_attention(*mine, causal=True, top_k=64)
output.square().sum().backward()

expected = fasterattn.attention(*whole.requires_grad_(), causal=True, top_k=64)
expected.square().sum().backward()
torch.testing.assert_close(output, expected.tensor_split(ranks, -2)[rank])
torch.testing.assert_close(mine.grad, whole.grad.tensor_split(ranks, -2)[rank])
print(f"rank {rank}: {output.shape[-2]} of {LENGTH} tokens, matching one process\n", end="")
dist.destroy_process_group()
