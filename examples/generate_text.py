"""Generate text greedily, with the key-value cache kept on the device from one token to the next.

The model is a decoder as Optimum exports it (`optimum-cli export onnx -m distilbert/distilgpt2 gpt2`), with the
inputs `past_key_values.*` and the outputs `present.*`.

    python examples/generate_text.py gpt2/model.onnx gpt2/tokenizer.json "A graphics card is"
"""

import argparse

import numpy as np
from tokenizers import Tokenizer

import glinfer

FLOATS = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def generate(session, prompt):
    """Yield the id of each next token. Only the new ids go to the device, and only the logits come back."""
    inputs = {value.name: value for value in session.get_inputs()}
    cache = {
        name: np.zeros((1, value.shape[1], 0, value.shape[3]), FLOATS[value.type])
        for name, value in inputs.items()
        if name.startswith("past_key_values")
    }
    presents = [name.replace("past_key_values", "present") for name in cache]
    new, length = list(prompt), len(prompt)
    while True:
        step = {
            "input_ids": np.array([new], np.int64),
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": np.arange(length - len(new), length, dtype=np.int64)[None],
        }
        feeds = {name: value for name, value in step.items() if name in inputs} | cache
        logits, *kept = session.run(["logits", *presents], feeds, keep_on_device=presents)
        cache = dict(zip(cache, kept, strict=True))
        new, length = [int(logits[0, -1].argmax())], length + 1
        yield new[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="an ONNX file")
    parser.add_argument("tokenizer", help="its tokenizer.json")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=30, help="how many to generate")
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(arguments.tokenizer).compile()
    prompt = tokenizer.encode(arguments.prompt).ids
    text = tokenizer.decode_stream(prompt)
    with glinfer.InferenceSession(arguments.model, backend=arguments.backend) as session:
        print(arguments.prompt, end="", flush=True)
        tokens = generate(session, prompt)
        for _ in range(arguments.tokens):
            print(text.step(next(tokens)) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
