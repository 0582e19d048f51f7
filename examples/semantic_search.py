"""Rank sentences by how close they are in meaning to a query, with all-MiniLM-L6-v2 (a 90 MB download).

python examples/semantic_search.py "how do I keep bread fresh?"
python examples/semantic_search.py "refund policy" --sentences one_on_each_line.txt
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import glinfer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH = 32
SENTENCES = [
    "A loaf lasts longer in a linen bag than in the fridge.",
    "Shaders are small programs that run on the graphics card.",
    "The night train to Vienna leaves from platform four.",
    "Tomatoes need six hours of sun a day.",
    "Interest is paid on the last day of each month.",
    "A puppy should be walked several times a day.",
]


def embed(session, tokenizer, texts):
    """One unit vector for each text: the mean of its tokens' vectors."""
    encoded = tokenizer.encode_batch(texts, padding=Padding(), truncation=Truncation(max_length=256))
    ids = np.array([text.ids for text in encoded], np.int64)
    mask = np.array([text.attention_mask for text in encoded], np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    [tokens] = session.run(["last_hidden_state"], feeds)
    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("query", nargs="?", default="How do I keep bread fresh?")
    parser.add_argument("--sentences", type=Path, help="a text file with a sentence on each line")
    parser.add_argument("--top", type=int, default=10, help="how many to print")
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()

    lines = arguments.sentences.read_text(encoding="utf-8-sig").splitlines() if arguments.sentences else SENTENCES
    texts = [arguments.query, *filter(str.strip, lines)]
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()

    with glinfer.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"), backend=arguments.backend) as session:
        print(f"{arguments.query}  [{session.device.backend}: {session.device.name}]")
        vectors = np.concatenate([embed(session, tokenizer, texts[n : n + BATCH]) for n in range(0, len(texts), BATCH)])
    for score, text in sorted(zip(vectors[1:] @ vectors[0], texts[1:], strict=True), reverse=True)[: arguments.top]:
        print(f"{score:6.3f}  {text}")


if __name__ == "__main__":
    main()
