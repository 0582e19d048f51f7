"""Tiny language models in the layouts that exporters write, and greedy text from onnxruntime to compare with."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper

from support.models import make_model, noise, onnxruntime_run

SPECIAL = ["<s>", "<end>", "<user>", "<system>", "<assistant>"]
#: In byte-level BPE's spelling: a space, the two bytes of é, and one merged token.
VOCABULARY = [*SPECIAL, *"abcdefghijklmnopqrstuvwxyz", "Ġ", "Ã", "©", "ab"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
HEADS, DEPTH = 2, 16
WIDTH = HEADS * DEPTH
PASTS = ["past_key_values.0.key", "past_key_values.0.value"]
_ATTENTION = {
    "optimum": """
        sq = Reshape(q, apart) hq = Transpose<perm=[0, 2, 1, 3]>(sq)
        sk = Reshape(k, apart) hk = Transpose<perm=[0, 2, 1, 3]>(sk) ykey = Concat<axis=2>(key, hk)
        sv = Reshape(v, apart) hv = Transpose<perm=[0, 2, 1, 3]>(sv) yvalue = Concat<axis=2>(value, hv)
        columns = Range(zero, total, second) rows = Unsqueeze(position_ids, around)
        keep = LessOrEqual(columns, rows) turned = Transpose<perm=[0, 1, 3, 2]>(ykey) scores = MatMul(hq, turned)
        masked = Where(keep, scores, lowest) weights = Softmax(masked) mixed = MatMul(weights, yvalue)
        back = Transpose<perm=[0, 2, 1, 3]>(mixed) a = Reshape(back, together)
        r = Add(a, x) ylogits = MatMul(r, head)""",
    "genai": f"""
        count = ReduceSum<keepdims=0>(attention_mask, axis1) before = Sub(count, second) last = Cast<to=6>(before)
        length = Cast<to=6>(total)
        a, ykey, yvalue = com.microsoft.GroupQueryAttention<num_heads={HEADS}, kv_num_heads={HEADS}, do_rotary=1>(
            q, k, v, key, value, last, length, cos, sin)
        r = Add(a, x)
        ylogits = com.microsoft.MatMulNBits<K={WIDTH}, N={len(VOCABULARY)}, bits=4, block_size=32>(
            r, levels, scales)""",
}


def make_decoder(layout="optimum", context=128):
    """One layer of attention. Special tokens have logits of 0, so greedy text has none."""
    is_plain = np.arange(len(VOCABULARY)) >= len(SPECIAL)
    constants = {
        "words": noise(len(VOCABULARY), WIDTH), **{f"w{x}": noise(WIDTH, WIDTH, seed=ord(x)) / 4 for x in "qkv"},
        "head": noise(WIDTH, len(VOCABULARY)) * is_plain, "scales": (is_plain / 8).astype(np.float32),
        "levels": np.random.default_rng(0).integers(0, 256, (len(VOCABULARY), 1, 16), np.uint8),
        "cos": np.cos(noise(context, DEPTH // 2)), "sin": np.sin(noise(context, DEPTH // 2)),
        "apart": [0, 0, HEADS, DEPTH], "together": [0, 0, WIDTH], "around": [1, 3], "axis1": [1],
        "zero": np.int64(0), "second": np.int64(1), "lowest": np.finfo(np.float32).min,
    }  # fmt: skip
    body = """x = Gather(words, input_ids) q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
        sizes = Shape(attention_mask) total = Gather(sizes, second)"""
    inputs = {"input_ids": ("int64", ["batch", "new"]), "attention_mask": ("int64", ["batch", "total"])}
    if layout == "optimum":
        inputs["position_ids"] = inputs["input_ids"]
    inputs |= dict.fromkeys(["key", "value"], ("float32", ["batch", HEADS, "past", DEPTH]))
    model = make_model(body + _ATTENTION[layout], inputs, constants)
    del model.graph.output[:]
    model.graph.output.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in [
            ("ylogits", ["batch", "new", len(VOCABULARY)]),
            *((name, ["batch", HEADS, "total", DEPTH]) for name in ("ykey", "yvalue")),
        ]
    )
    outputs = {"ylogits": "logits", "ykey": "present.0.key", "yvalue": "present.0.value"}
    return renamed(model, {"key": PASTS[0], "value": PASTS[1], **outputs})


def renamed(model, names):
    for value in [*model.graph.input, *model.graph.output]:
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]
    return model


def tokenizer_json():
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    vocabulary = {token: n for n, token in enumerate(VOCABULARY)}
    return {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": n, "content": token, "special": True, **flags} for n, token in enumerate(SPECIAL)],
        "pre_tokenizer": bytewise,
        "decoder": bytewise,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [["a", "b"]]},
    }


def write_json(path, settings):
    path.write_text(json.dumps(settings), "utf-8")


def write_folder(folder, layout="optimum", context=128, file="model.onnx", model=None):
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    external = {"location": f"{(folder / file).name}_data", "size_threshold": 1024}
    onnx.save(model or make_decoder(layout, context), folder / file, save_as_external_data=True, **external)
    write_json(folder / "tokenizer.json", tokenizer_json())
    tokens = {"bos_token": {"content": "<s>"}, "eos_token": "<end>"}
    if layout == "genai":
        write_json(folder / "tokenizer_config.json", tokens)
        write_json(folder / "genai_config.json", {"model": {"context_length": context, "decoder": {"filename": file}}})
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    else:
        write_json(folder / "tokenizer_config.json", {**tokens, "chat_template": TEMPLATE})
        write_json(folder / "config.json", {"max_position_embeddings": context})
    return folder


def encode(text):
    spelled, tokens = text.encode().decode("latin-1").replace(" ", "Ġ"), []
    while spelled:
        token = max((token for token in VOCABULARY if spelled.startswith(token)), key=len, default="")
        tokens += [VOCABULARY.index(token)] if token else []
        spelled = spelled[len(token) or 1 :]
    return tokens


def decode(tokens):
    return "".join(VOCABULARY[n] for n in tokens).replace("Ġ", " ").encode("latin-1").decode(errors="replace")


def prompt_of(messages):
    return encode("<s>" + "".join(f"<{m['role']}>{m['content']}<end>" for m in messages) + "<assistant>")


def greedy_tokens(layout, prompt, count, context=128):
    """What onnxruntime gives after a prompt, with no cache."""
    model, tokens = make_decoder(layout, context), list(prompt)
    for _ in range(count):
        feeds = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), np.int64)}
        feeds |= dict.fromkeys(PASTS, np.zeros((1, HEADS, 0, DEPTH), np.float32))
        if layout == "optimum":
            feeds["position_ids"] = np.arange(len(tokens))[None]
        tokens.append(int(onnxruntime_run(model, feeds)[0][0, -1].argmax()))
    return tokens[len(prompt) :]


def greedy_answer(layout, messages, text, count, context=128):
    return decode(greedy_tokens(layout, prompt_of([*messages, {"role": "user", "content": text}]), count, context))
