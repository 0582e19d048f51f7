"""Times a decoder on each engine. Tokens are given and not sampled, so that all do the same work."""

import statistics
import time
from pathlib import Path

import engines
import numpy as np
from decoders import SIZES, Sizes

PROMPT, LONG = 512, 3584
#: The new tokens of each turn of three conversations. Each turn is answered with `_ANSWER` tokens.
CHAT = (29, 11, 2, 170, 23), (40,), (7,)
_ANSWER, _TIMED_TOKENS = 40, 64


class _Onnx:
    def __init__(self, sizes: Sizes) -> None:
        self.past, self.present = ([f"{name}.{x}" for x in sizes.cache] for name in ("past_key_values", "present"))
        self._empty = np.zeros((1, sizes.kv_heads, 0, sizes.head), np.float16)
        self.clear()

    def clear(self) -> None:
        self.length, self.cache = 0, [self._empty] * len(self.past)

    def feeds(self, count: int) -> dict:
        ids, self.length = np.arange(self.length, self.length + count)[None], self.length + count
        return {"input_ids": ids, "attention_mask": np.ones((1, self.length), np.int64)}


class _Glinfer(_Onnx):
    def __init__(self, path: Path, sizes: Sizes, backend: str) -> None:
        import glinfer

        super().__init__(sizes)
        self.session = glinfer.InferenceSession(path, backend, host_fallback=False)

    def step(self, count: int) -> np.ndarray:
        feeds = self.feeds(count) | dict(zip(self.past, self.cache, strict=True))
        logits, *self.cache = self.session.run(None, feeds, keep_on_device=self.present)
        return logits


class _Provider(_Onnx):
    def __init__(self, path: Path, sizes: Sizes) -> None:
        super().__init__(sizes)
        self._session = engines.onnxruntime_session(path, {}, {})

    def step(self, count: int) -> np.ndarray:
        binding = self._session.io_binding()
        for name, value in self.feeds(count).items():
            binding.bind_cpu_input(name, value)
        binding.bind_output("logits", "cpu")
        for name, value, output in zip(self.past, self.cache, self.present, strict=True):
            (binding.bind_cpu_input if isinstance(value, np.ndarray) else binding.bind_ortvalue_input)(name, value)
            binding.bind_output(output, "webgpu")
        self._session.run_with_iobinding(binding)
        logits, *self.cache = binding.get_outputs()
        return logits.numpy()


class _LlamaCpp:
    def __init__(self, path: Path) -> None:
        from cyllama.llama import llama_cpp

        llama_cpp.ggml_backend_load_all()
        llama_cpp.llama_backend_init()
        of_model, of_context = llama_cpp.LlamaModelParams(), llama_cpp.LlamaContextParams()
        of_model.n_gpu_layers, of_context.n_ctx = 99, 4096
        self._model, self._batch = llama_cpp.LlamaModel(str(path), of_model), llama_cpp.llama_batch_get_one
        self._context, self.length = llama_cpp.LlamaContext(self._model, of_context), 0

    def clear(self) -> None:
        self._context.kv_cache_clear()
        self.length = 0

    def step(self, count: int) -> None:
        self._context.decode(self._batch([7] * count, self.length))
        self._context.synchronize()
        self.length += count


def open_decoder(engine: str, name: str, folder: Path):
    if engine == "llama.cpp":
        return _LlamaCpp(folder / f"{name}.gguf")
    path = folder / f"{name}.onnx"
    return _Provider(path, SIZES[name]) if engine == "webgpu" else _Glinfer(path, SIZES[name], engine)


def _seconds(decoder, count: int) -> float:
    start = time.perf_counter()
    decoder.step(count)
    return time.perf_counter() - start


def _host_bytes() -> int:
    """Resident memory other than mapped files."""
    (line,) = (x for x in Path("/proc/self/status").read_text().splitlines() if x.startswith("RssAnon"))
    return 1024 * int(line.split()[1])


def measure(engine: str, name: str, folder: Path) -> dict:
    """A chat from a cold start, and then the rates in tokens a second."""
    decoder, steps = open_decoder(engine, name, folder), []
    for conversation in CHAT:
        decoder.clear()
        steps += [_seconds(decoder, count) for turn in conversation for count in (turn, *[1] * _ANSWER)]
    result = {"chat": {"first": steps[0], "worst": sorted(steps[1:])[:-4:-1]}}
    prompts = []
    for _ in range(4):
        decoder.clear()
        prompts.append(_seconds(decoder, PROMPT))
    result["prompt"] = PROMPT / min(prompts)
    result["decoding"] = 1 / statistics.median(_seconds(decoder, 1) for _ in range(_TIMED_TOKENS))
    while decoder.length < LONG:
        decoder.step(min(PROMPT, LONG - decoder.length))
    result["long"] = 1 / statistics.median(_seconds(decoder, 1) for _ in range(_TIMED_TOKENS))
    if isinstance(decoder, _Onnx):
        logits, reference = decoder.step(1).astype(np.float32), folder / f"{name}.npy"
        if not reference.exists():
            np.save(reference, logits)
        result["difference"] = float(np.linalg.norm(logits - np.load(reference)) / np.linalg.norm(logits))
    if isinstance(decoder, _Glinfer):
        needed = (folder / f"{name}.data").stat().st_size + sum(2 * np.prod(x.shape) for x in decoder.cache)
        result |= {"memory": decoder.session._context.device.memory()[1] / int(needed), "host_bytes": _host_bytes()}
    return result
