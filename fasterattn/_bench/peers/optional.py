"""Peers from other packages. They are for CPU inference, and take part if they are installed."""

import importlib.util
import math
import sys
from typing import Any

import torch
from torch import Tensor

from fasterattn._bench.peers import Call, Options, Peer, sdpa_arguments


def missing_package(name: str) -> str | None:
    """A package that the peer needs, and that is not installed."""
    needed = ("onnx", name) if name == "onnxruntime" else (name,) if name in OPTIONAL else ()
    return next((package for package in needed if not importlib.util.find_spec(package)), None)


def onnxruntime(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Call:
    """Its fused MultiHeadAttention operator, for plain or causal float32. That takes the query as
    [B, L, H x E], and is timed on a copy in that layout."""
    from onnx import TensorProto, helper

    batch, heads, length, _ = query.shape
    node = helper.make_node(
        "MultiHeadAttention", ["q", "k", "v"], ["o"], domain="com.microsoft",
        num_heads=heads, unidirectional=int(options.get("causal", False)),
    )  # fmt: skip
    *inputs, output = (helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in "qkvo")
    session = _session_of(node, inputs, [output])
    feed = {"q": query.transpose(1, 2).flatten(2).numpy(), "k": key.numpy(), "v": value.numpy()}
    return lambda: (
        torch.from_numpy(session.run(None, feed)[0]).view(batch, length, heads, -1).transpose(1, 2)
    )


def onnxruntime_decoding(query: Tensor, key: Tensor, value: Tensor) -> Call:
    """Its GroupQueryAttention operator, for one query on float32 keys `[B, Hkv, S, E]`. That
    appends in place, so it is given the last key again."""
    from onnx import TensorProto, helper

    batch, heads, _, _ = query.shape
    _, key_heads, keys, _ = key.shape
    output = torch.empty_like(query)
    inputs = {
        "q": query.view(batch, 1, -1),
        "k": key[:, :, -1].reshape(batch, 1, -1).clone(),
        "v": value[:, :, -1].reshape(batch, 1, -1).clone(),
        "keys": key,
        "values": value,
        "last": torch.full((batch,), keys - 1, dtype=torch.int32),
        "total": torch.tensor([keys], dtype=torch.int32),
    }
    outputs = {"o": output.view(batch, 1, -1), "new_keys": key, "new_values": value}
    kinds = {torch.float32: TensorProto.FLOAT, torch.int32: TensorProto.INT32}
    node = helper.make_node(
        "GroupQueryAttention", [*inputs], [*outputs], domain="com.microsoft",
        num_heads=heads, kv_num_heads=key_heads,
    )  # fmt: skip
    described = [
        [helper.make_tensor_value_info(name, kinds[x.dtype], x.shape) for name, x in side.items()]
        for side in (inputs, outputs)
    ]
    session = _session_of(node, *described)
    binding = session.io_binding()
    for bind, side in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, x in side.items():
            bind(name, "cpu", 0, kinds[x.dtype], x.shape, x.data_ptr())

    def call(_kept_alive: object = inputs) -> Tensor:
        session.run_with_iobinding(binding)
        return output

    return call


def _session_of(node: Any, inputs: list[Any], outputs: list[Any]) -> Any:
    from onnx import helper

    model = helper.make_model(
        helper.make_graph([node], "attention", inputs, outputs),
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)],
        ir_version=9,
    )
    return onnx_session(model.SerializeToString())


def onnx_session(model: bytes | str) -> Any:
    """On as many threads as torch."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.log_severity_level = 3
    # Its idle threads would otherwise spin through the next contender's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, settings)


def openvino(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Call:
    """Its ScaledDotProductAttention operator, compiled for these shapes, on the operands' own
    memory. It is held to their precision, which it would otherwise lower where it can."""
    library = _openvino_without_telemetry()
    operands, mask, causal = _with_additive_mask(query, key, value, options)
    kinds = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
    kind = getattr(library.Type, kinds[query.dtype])

    def shared(tensor: Tensor) -> Any:
        return library.Tensor(tensor.view(torch.uint8).numpy(), list(tensor.shape), kind)

    tensors = [tensor.contiguous() for tensor in (*operands, mask) if tensor is not None]
    inputs = [library.opset13.parameter(list(tensor.shape), kind) for tensor in tensors]
    node = library.opset13.scaled_dot_product_attention(*inputs, causal=causal)
    settings = {
        "INFERENCE_PRECISION_HINT": kind,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # or it would take fewer threads than it is given
        "ENABLE_CPU_PINNING": False,  # or it would pin the thread that every contender runs on
    }
    model = library.Core().compile_model(library.Model([node], inputs), "CPU", settings)
    request, output = model.create_infer_request(), torch.empty(query.shape, dtype=query.dtype)
    for index, tensor in enumerate(tensors):
        request.set_input_tensor(index, shared(tensor))
    request.set_output_tensor(shared(output))

    def call(_kept_alive: list[Tensor] = tensors) -> Tensor:
        request.infer(share_outputs=True)
        return output

    return call


def zentorch(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Call:
    """The operator that its `torch.compile` backend puts in SDPA's place."""
    importlib.import_module("zentorch")
    operands, mask, causal = _with_additive_mask(query, key, value, options)
    operator = torch.ops.zentorch.zentorch_sdpa.default
    return lambda: operator(*operands, 0.0, causal, attn_mask=mask)[0]


def _with_additive_mask(
    query: Tensor, key: Tensor, value: Tensor, options: Options
) -> tuple[list[Tensor], Tensor | None, bool]:
    operands, mask, causal = sdpa_arguments(query, key, value, options)
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(query.dtype)
    return operands, mask, causal


def _openvino_without_telemetry() -> Any:
    """Importing OpenVINO reports its use over the network, unless this module fails to import."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)
    importlib.import_module("openvino.opset13")
    return modules["openvino"]


OPTIONAL: dict[str, Peer] = {"onnxruntime": onnxruntime, "openvino": openvino, "zentorch": zentorch}
