"""Llama-shaped decoders with seeded random 4-bit weights: in ONNX as model hubs publish them, and in GGUF.

Only the last position has logits, which is the work that llama.cpp does for a prompt.
"""

from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BLOCK, CONTEXT = 32, 8192


class Sizes(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    inner: int
    vocabulary: int

    @property
    def head(self) -> int:
        return self.width // self.heads

    @property
    def cache(self) -> list[str]:
        return [f"{layer}.{part}" for layer in range(self.layers) for part in ("key", "value")]


SIZES = {"1B": Sizes(16, 2048, 32, 8, 8192, 128256), "8B": Sizes(32, 4096, 32, 8, 14336, 128256)}


def _scales(random: np.random.Generator, depth: int, columns: int) -> np.ndarray:
    """They are signed, or the levels' mean of -0.5 would swamp the signal."""
    return ((2 * random.random(depth * columns // BLOCK, np.float32) - 1) * 0.35 / depth**0.5).astype(np.float16)


def _random_bytes(random: np.random.Generator, count: int) -> np.ndarray:
    return random.bit_generator.random_raw(count // 8).view(np.uint8)


class _Graph:
    def __init__(self, data: BinaryIO) -> None:
        self.nodes, self.weights, self.random, self._data = [], [], np.random.default_rng(0), data

    def weight(self, array: np.ndarray) -> str:
        name = f"w{len(self.weights)}"
        if array.nbytes < 1024:
            self.weights.append(numpy_helper.from_array(array, name))
            return name
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, dims=array.shape, data_type=kind, data_location=TensorProto.EXTERNAL)
        for key, value in (
            ("location", Path(self._data.name).name),
            ("offset", self._data.tell()),
            ("length", array.nbytes),
        ):
            tensor.external_data.add(key=key, value=str(value))
        array.tofile(self._data)
        self.weights.append(tensor)
        return name

    def node(self, operator: str, *inputs: str, outputs: list[str] | None = None, **attributes) -> list[str]:
        domain, _, name = operator.rpartition(".")
        outputs = outputs or [f"t{len(self.nodes)}"]
        self.nodes.append(
            helper.make_node(name, inputs, outputs, f"{name}{len(self.nodes)}", domain=domain, **attributes)
        )
        return outputs

    def linear(self, x: str, depth: int, columns: int, outputs: list[str] | None = None) -> str:
        levels = _random_bytes(self.random, depth * columns // 2).reshape(columns, depth // BLOCK, BLOCK // 2)
        weights = self.weight(levels), self.weight(_scales(self.random, depth, columns))
        shape = {"K": depth, "N": columns, "bits": 4, "block_size": BLOCK}
        return self.node("com.microsoft.MatMulNBits", x, *weights, outputs=outputs, **shape)[0]

    def gain(self, width: int) -> str:
        return self.weight(self.random.uniform(0.8, 1.2, width).astype(np.float16))

    def add_and_norm(self, residual: str, x: str, width: int) -> list[str]:
        outputs = [f"n{len(self.nodes)}", "", "", f"s{len(self.nodes)}"]
        operator = "com.microsoft.SkipSimplifiedLayerNormalization"
        return self.node(operator, residual, x, self.gain(width), outputs=outputs, epsilon=1e-5)[::3]


def _build(graph: _Graph, sizes: Sizes) -> None:
    width, node, one = sizes.width, graph.node, graph.weight(np.int64([1]))
    angles = np.outer(np.arange(CONTEXT), 500000.0 ** -(np.arange(0, sizes.head, 2) / sizes.head))
    tables = [graph.weight(function(angles).astype(np.float16)) for function in (np.cos, np.sin)]
    last = node("Cast", *node("Sub", *node("ReduceSum", "attention_mask", one), one), to=TensorProto.INT32)
    total = node(
        "Cast", *node("Gather", *node("Shape", "attention_mask"), graph.weight(np.array(1))), to=TensorProto.INT32
    )
    rows = graph.random.standard_normal((1024, width), np.float32).astype(np.float16)
    (residual,) = node("Gather", graph.weight(np.resize(rows, (sizes.vocabulary, width))), "input_ids")
    (x,) = node("SimplifiedLayerNormalization", residual, graph.gain(width), axis=-1, epsilon=1e-5, stash_type=1)
    for layer in range(sizes.layers):
        past, present = (
            [f"{name}.{layer}.{part}" for part in ("key", "value")] for name in ("past_key_values", "present")
        )
        qkv = [graph.linear(x, width, heads * sizes.head) for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads)]
        heads = {"num_heads": sizes.heads, "kv_num_heads": sizes.kv_heads, "do_rotary": 1}
        x, *_ = node(
            "com.microsoft.GroupQueryAttention",
            *qkv,
            *past,
            *last,
            *total,
            *tables,
            outputs=[f"a{layer}", *present],
            **heads,
        )
        x, residual = graph.add_and_norm(residual, graph.linear(x, width, width), width)
        gate, up = (graph.linear(x, width, sizes.inner) for _ in range(2))
        (x,) = node("Mul", *node("Mul", gate, *node("Sigmoid", gate)), up)
        x, residual = graph.add_and_norm(residual, graph.linear(x, sizes.inner, width), width)
    (x,) = node("Slice", x, graph.weight(np.int64([-1])), graph.weight(np.int64([2**62])), one)
    graph.linear(x, width, sizes.vocabulary, ["logits"])


def write_onnx(sizes: Sizes, path: Path) -> None:
    with path.with_suffix(".data").open("wb") as data:
        _build(graph := _Graph(data), sizes)
    value, half = helper.make_tensor_value_info, TensorProto.FLOAT16
    inputs = [
        value(name, TensorProto.INT64, ["batch", n]) for name, n in (("input_ids", "new"), ("attention_mask", "total"))
    ]
    inputs += [value(f"past_key_values.{x}", half, ["batch", sizes.kv_heads, "past", sizes.head]) for x in sizes.cache]
    outputs = [value("logits", half, ["batch", 1, sizes.vocabulary])]
    outputs += [value(f"present.{x}", half, ["batch", sizes.kv_heads, "total", sizes.head]) for x in sizes.cache]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    proto = helper.make_graph(graph.nodes, "decoder", inputs, outputs, graph.weights)
    onnx.save(helper.make_model(proto, opset_imports=opsets, ir_version=10), path)


def write_gguf(sizes: Sizes, path: Path) -> None:
    """The same shapes in Q4_0, with weights of their own."""
    import gguf

    file, random, width = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0), sizes.width
    settings = {
        "context_length": CONTEXT, "embedding_length": width, "block_count": sizes.layers,
        "feed_forward_length": sizes.inner, "head_count": sizes.heads, "head_count_kv": sizes.kv_heads,
        "layer_norm_rms_eps": 1e-5, "rope_dimension_count": sizes.head, "vocab_size": sizes.vocabulary,
        "tokenizer_model": "none",
    }  # fmt: skip
    for name, setting in settings.items():
        getattr(file, f"add_{name}")(setting)
    keys = sizes.kv_heads * sizes.head
    layer = {"attn_q": (width, width), "attn_k": (width, keys), "attn_v": (width, keys), "attn_output": (width, width)}
    layer |= {"ffn_gate": (width, sizes.inner), "ffn_up": (width, sizes.inner), "ffn_down": (sizes.inner, width)}
    matrices = dict.fromkeys(["token_embd", "output"], (width, sizes.vocabulary))
    matrices |= {f"blk.{n}.{name}": shape for n in range(sizes.layers) for name, shape in layer.items()}
    for name, (depth, columns) in matrices.items():
        blocks = _random_bytes(random, depth * columns // BLOCK * 18).reshape(-1, 18)
        blocks[:, :2] = _scales(random, depth, columns)[:, None].view(np.uint8)
        file.add_tensor(f"{name}.weight", blocks.reshape(columns, -1), raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    for name in ["output_norm", *(f"blk.{n}.{part}_norm" for n in range(sizes.layers) for part in ("attn", "ffn"))]:
        file.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    for write in (file.write_header_to_file, file.write_kv_data_to_file, file.write_tensors_to_file, file.close):
        write()
