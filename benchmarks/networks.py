"""The benchmark's networks, with seeded random weights: as PyTorch modules, and exported to ONNX."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np

TOKENS, VOCABULARY = 128, 30522
_TEXT = ("minilm_l6", "bert_base")


@dataclass(frozen=True)
class Case:
    network: str
    batch: int
    size: int  # an image's side, or a text's tokens
    form: str = ""  # "float16" or "int8", or else float32

    def __str__(self) -> str:
        return f"{self.network} {self.batch}x{self.size} {self.form}".strip()

    def path(self, folder: Path) -> Path:
        return folder / f"{self.network}{self.form and '.'}{self.form}.onnx"

    def reference(self, folder: Path) -> Path:
        """Where the float32 result is kept."""
        return folder / f"{self.network} {self.batch}x{self.size}.npy"

    def feeds(self) -> dict[str, np.ndarray]:
        random, side = np.random.default_rng(0), self.size
        if self.network in _TEXT:
            ids = random.integers(0, VOCABULARY, (self.batch, side))
            return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        shapes = {
            "whisper_encoder": {"features": (80, side)},
            "sd_unet": {"latent": (4, side, side), "timestep": (320,), "text": (77, 768)},
            "sd_vae_decoder": {"latent": (4, side, side)},
            "image_filter": {"image": (3, side * 9 // 16, side)},
        }.get(self.network, {"image": (3, side, side)})
        return {name: random.standard_normal((self.batch, *shape), dtype=np.float32) for name, shape in shapes.items()}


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
HALF_CASES = [
    Case("resnet50", 32, 224, "float16"),
    Case("vit_b16", 32, 224, "float16"),
    Case("bert_base", 16, 512, "float16"),
    Case("whisper_encoder", 1, 3000, "float16"),
    Case("detector", 8, 640, "float16"),
    Case("sd_unet", 2, 64, "float16"),
    Case("sd_vae_decoder", 1, 64, "float16"),
]
#: Each beside its float32 form: dynamic quantization, and QDQ.
INT8_CASES = [Case(*case, form) for case in (("bert_base", 16, 512), ("resnet50", 32, 224)) for form in ("", "int8")]
START_CASES = [Case("resnet50", 1, 224), Case("detector", 1, 640), Case("minilm_l6", 1, TOKENS)]
_SIZES = _HEADLINE | {case.network: case.size for case in HALF_CASES} | {"image_filter": 640}


def module(network: str, attention: str = "sdpa"):
    import torch

    class Picking(torch.nn.Module):
        def __init__(self, inner, names, output):
            super().__init__()
            self.inner, self.names, self.output = inner, names, output

        def forward(self, *inputs):
            return self.inner(**dict(zip(self.names, inputs, strict=True)))[self.output]

    torch.manual_seed(0)
    if network == "whisper_encoder":
        from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

        sizes = {"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
        model = WhisperEncoder(WhisperConfig(**sizes, attn_implementation=attention))
        return Picking(model, ["input_features"], "last_hidden_state").eval()
    if network in _TEXT:
        from transformers import BertConfig, BertModel

        sizes = (
            {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536} if network == "minilm_l6" else {}
        )
        model = BertModel(BertConfig(**sizes, attn_implementation=attention), add_pooling_layer=False)
        return Picking(model, list(Case(network, 1, 1).feeds()), "last_hidden_state").eval()
    if network == "vit_b16":
        from transformers import ViTConfig, ViTForImageClassification

        model = ViTForImageClassification(ViTConfig(num_labels=1000, attn_implementation=attention))
        return Picking(model, ["pixel_values"], "logits").eval()
    if network == "image_filter":
        layers = [torch.nn.Conv2d(*channels, 3, padding=1) for channels in itertools.pairwise([3, *[32] * 7, 3])]
        for layer in layers:
            torch.nn.init.kaiming_normal_(layer.weight)
        return torch.nn.Sequential(*(x for layer in layers[:-1] for x in (layer, torch.nn.ReLU())), layers[-1]).eval()
    import architectures
    import torchvision

    if network.startswith("sd_"):
        return (architectures.UNet if network == "sd_unet" else architectures.VaeDecoder)().eval()
    model = (architectures.Detector() if network == "detector" else torchvision.models.get_model(network)).eval()
    with torch.no_grad():
        # Batch norm is fitted to the inputs, or the signal would die out and any output would pass the check.
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = None
                layer.train()
                layer.bias.normal_(0.5, 0.5)
        model(torch.from_numpy(Case(network, 4, 224).feeds()["image"]))
    return model.eval()


def export(network: str, forms: set[str], folder: Path) -> None:
    """Write those of a network's forms that are missing."""
    if not (plain := Case(network, 1, 1).path(folder)).exists():
        _export(network, folder)
    for form in forms:
        if not (case := Case(network, 2, _SIZES.get(network, 224), form)).path(folder).exists():
            _convert(plain, case, case.path(folder))


def _convert(plain: Path, case: Case, path: Path) -> None:
    """Make a form with onnxruntime's own tools."""
    import onnx
    from onnxruntime import quantization
    from onnxruntime.transformers.onnx_model import OnnxModel

    if case.form == "float16":
        model = OnnxModel(onnx.load(plain))
        model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
        model.save_model_to_file(str(path))
    elif case.network in _TEXT:
        quantization.quantize_dynamic(plain, path)
    else:
        samples = iter([case.feeds()])
        reader = SimpleNamespace(get_next=lambda: next(samples, None))
        quantization.quantize_static(plain, path, reader, per_channel=True)


def _export(network: str, folder: Path) -> None:
    """Write NETWORK.onnx, and the weights for PyTorch."""
    import torch

    torch.set_num_threads(2)
    # The default attention exports an IsNaN in each layer, which the WebGPU provider would run on the CPU.
    model, feeds = module(network, "eager"), Case(network, 2, _SIZES.get(network, 224)).feeds()
    free = {0: "batch", 1: "size"} if network in _TEXT else {0: "batch"}
    if network in ("resnet50", "detector"):
        free |= {2: "size", 3: "size"}
    torch.save(model.state_dict(), folder / f"{network}.pt")
    device = "cuda" if torch.cuda.is_available() and network.startswith("sd_") else "cpu"  # exporting runs the model
    model, inputs = model.to(device), tuple(torch.from_numpy(x).to(device) for x in feeds.values())
    names = {"input_names": list(feeds), "output_names": ["output"], "dynamic_axes": dict.fromkeys(feeds, free)}
    with torch.no_grad():
        torch.onnx.export(model, inputs, str(folder / f"{network}.onnx"), opset_version=17, dynamo=False, **names)
