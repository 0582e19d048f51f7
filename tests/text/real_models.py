"""Greedy chats with real exports of SmolLM2, against transformers' tokenizer and template and onnxruntime's logits.

The suite does not collect this. `.ci/run text` runs it, in the environment of .ci/drivers/exporters.
"""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from transformers import AutoTokenizer

from glinfer_text import Chat

SYSTEM, TURNS, COUNT = "Be brief.", ["What is the capital of France?", "And of Japan?", "Translate café ☕"], 8


def greedy(session, tokenizer, messages):
    prompt, answer = tokenizer.apply_chat_template(messages, add_generation_prompt=True), []
    inputs = {value.name: value.shape for value in session.get_inputs()}
    cache = {name: np.zeros((1, x[1], 0, x[3]), np.float32) for name, x in inputs.items() if name.startswith("past")}
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in cache)]
    while len(answer) < COUNT and tokenizer.eos_token_id not in answer:
        new, total = answer[-1:] or prompt, len(prompt) + len(answer)
        feeds = {"input_ids": [new], "attention_mask": [[1] * total], "position_ids": [range(total - len(new), total)]}
        logits, *presents = session.run(outputs, {k: np.int64(v) for k, v in feeds.items() if k in inputs} | cache)
        cache = dict(zip(cache, presents, strict=True))
        answer.append(int(logits[0, -1].argmax()))
    return tokenizer.decode(answer, skip_special_tokens=True)


@pytest.mark.parametrize("exporter", ["optimum", "genai"])
def test_greedy_text_equals_onnxruntimes(exporter):
    folder = Path(os.environ["GLINFER_TEST_EXPORTS"], exporter)
    session, tokenizer = onnxruntime.InferenceSession(folder / "model.onnx"), AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "system", "content": SYSTEM}]
    with Chat(folder, system=SYSTEM, temperature=0, max_tokens=COUNT, backend="gl", host_fallback=False) as chat:
        for number, text in enumerate(TURNS):
            messages.append({"role": "user", "content": text})
            messages.append({"role": "assistant", "content": greedy(session, tokenizer, messages)})
            assert "".join(chat.send(text)) == messages[-1]["content"]
            assert (chat.usage.cached_tokens > 0) == (number > 0)
    assert "Paris" in messages[2]["content"]
