"""The benchmark's networks, with seeded random weights: as PyTorch modules, and exported to ONNX."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

TOKENS, VOCABULARY = 128, 30522
DECODER_LAYERS, DECODER_HEADS = 12, 12


@dataclass(frozen=True)
class Case:
    network: str
    batch: int
    size: int  # an image's side, or a text's tokens

    def __str__(self) -> str:
        return f"{self.network} {self.batch}x{self.size}"

    def feeds(self) -> dict[str, np.ndarray]:
        random = np.random.default_rng(0)
        if self.network == "minilm_l6":
            ids = random.integers(0, VOCABULARY, (self.batch, self.size))
            return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return {"image": random.standard_normal((self.batch, 3, self.size, self.size), dtype=np.float32)}


_HEADLINE = {"resnet50": 224, "mobilenet_v2": 224, "minilm_l6": TOKENS, "vit_b16": 224}
MAIN_CASES = [Case(network, batch, size) for network, size in _HEADLINE.items() for batch in (1, 32)]
#: Squeeze-and-excite, large depthwise windows, dense concatenation, and odd sizes.
OTHER_CASES = [
    Case("efficientnet_b0", 1, 224),
    Case("efficientnet_b0", 13, 224),
    Case("convnext_tiny", 1, 224),
    Case("convnext_tiny", 13, 224),
    Case("densenet121", 1, 224),
    Case("densenet121", 13, 224),
    Case("resnet50", 5, 199),
    Case("minilm_l6", 7, 77),
]


def module(network: str, attention: str = "sdpa"):
    import torch

    class Picking(torch.nn.Module):
        def __init__(self, inner, names, output):
            super().__init__()
            self.inner, self.names, self.output = inner, names, output

        def forward(self, *inputs):
            return self.inner(**dict(zip(self.names, inputs, strict=True)))[self.output]

    torch.manual_seed(0)
    if network == "minilm_l6":
        from transformers import BertConfig, BertModel

        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
        model = BertModel(BertConfig(**sizes, attn_implementation=attention), add_pooling_layer=False)
        return Picking(model, list(Case(network, 1, 1).feeds()), "last_hidden_state").eval()
    if network == "vit_b16":
        from transformers import ViTConfig, ViTForImageClassification

        model = ViTForImageClassification(ViTConfig(num_labels=1000, attn_implementation=attention))
        return Picking(model, ["pixel_values"], "logits").eval()
    import torchvision

    model = torchvision.models.get_model(network).eval()
    with torch.no_grad():
        # Batch norm is fitted to the inputs, or the signal would die out and any output would pass the check.
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = None
                layer.train()
                layer.bias.normal_(0.5, 0.5)
        model(torch.from_numpy(Case(network, 4, 224).feeds()["image"]))
    return model.eval()


def export(network: str, folder: Path) -> None:
    """Write NETWORK.onnx, and the weights for PyTorch."""
    import torch

    torch.set_num_threads(2)
    if network == "gpt2":
        return _export_decoder(folder / "gpt2.onnx")
    # The default attention exports an IsNaN in each layer, which the WebGPU provider would run on the CPU.
    model, feeds = module(network, "eager"), Case(network, 2, _HEADLINE.get(network, 224)).feeds()
    free = {0: "batch", 1: "size"} if network == "minilm_l6" else {0: "batch"}
    if network == "resnet50":
        free |= {2: "size", 3: "size"}
    inputs = tuple(map(torch.from_numpy, feeds.values()))
    names = {"input_names": list(feeds), "output_names": ["output"], "dynamic_axes": dict.fromkeys(feeds, free)}
    with torch.no_grad():
        torch.onnx.export(model, inputs, str(folder / f"{network}.onnx"), opset_version=17, dynamo=False, **names)
    torch.save(model.state_dict(), folder / f"{network}.pt")


def _export_decoder(path: Path) -> None:
    """A decoder of GPT-2's size that takes one token and its cache."""
    import torch
    from torch import nn

    width = 64 * DECODER_HEADS

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = (
                nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)),
                nn.Linear(width, width),
            )
            self.mlp = nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
            )

        def forward(self, x, keys, values):
            q, k, v = (part.reshape(1, 1, DECODER_HEADS, 64).transpose(1, 2) for part in self.qkv(x).split(width, -1))
            keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
            mixed = torch.softmax(q @ keys.transpose(2, 3) / 8, -1) @ values
            x = x + self.out(mixed.transpose(1, 2).reshape(1, 1, width))
            return x + self.mlp(x), keys, values

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.positions = nn.Embedding(50257, width), nn.Embedding(1024, width)
            self.layers = nn.ModuleList(Layer() for _ in range(DECODER_LAYERS))
            self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 50257, bias=False))

        def forward(self, token, position, *past):
            x, present = self.tokens(token) + self.positions(position), []
            for n, layer in enumerate(self.layers):
                x, *cache = layer(x, *past[2 * n : 2 * n + 2])
                present += cache
            return self.head(x), *present

    torch.manual_seed(0)
    past, present = ([f"{name}{n}" for n in range(2 * DECODER_LAYERS)] for name in ("past", "present"))
    token = torch.zeros(1, 1, dtype=torch.int64)
    inputs = (token, token.clone(), *(torch.zeros(1, DECODER_HEADS, 5, 64) for _ in past))
    free = {name: {2: "past"} for name in past} | {name: {2: "total"} for name in present}
    names = {"input_names": ["token", "position", *past], "output_names": ["logits", *present], "dynamic_axes": free}
    with torch.no_grad():
        torch.onnx.export(Decoder().eval(), inputs, str(path), opset_version=20, dynamo=False, **names)
