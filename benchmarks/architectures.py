"""PyTorch modules for the networks that neither torchvision nor transformers has."""

import itertools

import torch
from torch import nn
from torch.nn import functional


def _unit(before: int, after: int, window: int = 1, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(before, after, window, stride, window // 2, bias=False), nn.BatchNorm2d(after), nn.SiLU()
    )


class _CrossStage(nn.Module):
    """Half of the channels pass through bottlenecks, and every stage's result is kept."""

    def __init__(self, before: int, after: int, repeats: int = 1) -> None:
        super().__init__()
        half = after // 2
        self.first, self.last = _unit(before, after), _unit((2 + repeats) * half, after)
        self.inner = nn.ModuleList(nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(repeats))

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        for layer in self.inner:
            parts.append(parts[-1] + layer(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """A one-stage detector of YOLO's small size. It gives [batch, 4 + 80, places]."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _unit(3, 32, 3, 2)
        stages = zip(itertools.pairwise((32, 64, 128, 256, 512)), (1, 2, 2, 1), strict=True)
        self.stages = nn.ModuleList(nn.Sequential(_unit(a, b, 3, 2), _CrossStage(b, b, n)) for (a, b), n in stages)
        self.narrow, self.widen = _unit(512, 256), _unit(1024, 512)
        self.up = nn.ModuleList([_CrossStage(768, 256), _CrossStage(384, 128)])
        self.halve = nn.ModuleList([_unit(128, 128, 3, 2), _unit(256, 256, 3, 2)])
        self.down = nn.ModuleList([_CrossStage(384, 256), _CrossStage(768, 512)])
        self.heads = nn.ModuleList(
            nn.Sequential(_unit(n, 128, 3), _unit(128, 128, 3), nn.Conv2d(128, 84, 1)) for n in (128, 256, 512)
        )

    def forward(self, x):
        *_, fine, middle, coarse = itertools.accumulate(self.stages, lambda y, stage: stage(y), initial=self.stem(x))
        pooled = itertools.accumulate(
            range(3), lambda y, _: functional.max_pool2d(y, 5, 1, 2), initial=self.narrow(coarse)
        )
        coarse = self.widen(torch.cat(list(pooled), 1))
        middle = self.up[0](torch.cat([functional.interpolate(coarse, scale_factor=2.0), middle], 1))
        fine = self.up[1](torch.cat([functional.interpolate(middle, scale_factor=2.0), fine], 1))
        middle = self.down[0](torch.cat([self.halve[0](fine), middle], 1))
        coarse = self.down[1](torch.cat([self.halve[1](middle), coarse], 1))
        found = torch.cat([head(y).flatten(2) for head, y in zip(self.heads, (fine, middle, coarse), strict=True)], 2)
        return torch.cat([found[:, :4], found[:, 4:].sigmoid()], 1)


class _Residual(nn.Module):
    def __init__(self, before: int, after: int, time: int = 0) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(32, n), nn.SiLU(), nn.Conv2d(n, after, 3, padding=1)) for n in (before, after)
        )
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(time, after)) if time else None
        self.skip = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x, time=None):
        y = self.first(x)
        return self.skip(x) + self.second(y if self.time is None else y + self.time(time)[:, :, None, None])


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int, context: int) -> None:
        super().__init__()
        self.heads, self.q, self.out = heads, nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.k, self.v = (nn.Linear(context, width, bias=False) for _ in range(2))

    def forward(self, x, context):
        q, k, v = (
            y.unflatten(2, (self.heads, -1)).transpose(1, 2) for y in (self.q(x), self.k(context), self.v(context))
        )
        if torch.onnx.is_in_onnx_export():
            mixed = torch.softmax(q @ k.transpose(2, 3) * (self.q.out_features // self.heads) ** -0.5, -1) @ v
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v)
        return self.out(mixed.transpose(1, 2).flatten(2))


class _Transformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter, self.leave = (
            nn.Sequential(nn.GroupNorm(32, width), nn.Conv2d(width, width, 1)),
            nn.Conv2d(width, width, 1),
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.own, self.cross = _Attention(width, 8, width), _Attention(width, 8, 768)
        self.widen, self.narrow = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, image, text):
        x = self.enter(image).flatten(2).transpose(1, 2)
        normed = self.norms[0](x)
        x = x + self.own(normed, normed)
        x = x + self.cross(self.norms[1](x), text)
        value, gate = self.widen(self.norms[2](x)).chunk(2, -1)
        x = x + self.narrow(value * functional.gelu(gate))
        return image + self.leave(x.transpose(1, 2).reshape(image.shape))


class UNet(nn.Module):
    """Stable Diffusion's UNet, cut to three levels of one layer. It takes the timestep already embedded."""

    def __init__(self) -> None:
        super().__init__()

        def layer(before: int, after: int) -> nn.Module:
            return nn.ModuleList([_Residual(before, after, 1280), _Transformer(after)])

        self.time = nn.Sequential(nn.Linear(320, 1280), nn.SiLU(), nn.Linear(1280, 1280))
        self.first = nn.Conv2d(4, 320, 3, padding=1)
        self.down = nn.ModuleList([layer(320, 320), layer(320, 640), layer(640, 1280)])
        self.halve, self.enlarge = (
            nn.ModuleList(nn.Conv2d(n, n, 3, stride, 1) for n in widths)
            for stride, widths in ((2, (320, 640)), (1, (1280, 640)))
        )
        self.middle, self.after_middle = layer(1280, 1280), _Residual(1280, 1280, 1280)
        widths = (2560, 1280), (1920, 1280), (1920, 640), (960, 640), (960, 320), (640, 320)
        self.up = nn.ModuleList(itertools.starmap(layer, widths))
        self.last = nn.Sequential(nn.GroupNorm(32, 320), nn.SiLU(), nn.Conv2d(320, 4, 3, padding=1))

    def forward(self, latent, timestep, text):
        time, skips = self.time(timestep), [self.first(latent)]
        for level, (residual, transformer) in enumerate(self.down):
            skips.append(transformer(residual(skips[-1], time), text))
            skips += [halve(skips[-1]) for halve in self.halve[level : level + 1]]
        x = self.after_middle(self.middle[1](self.middle[0](skips[-1], time), text), time)
        for n, (residual, transformer) in enumerate(self.up):
            x = transformer(residual(torch.cat([x, skips.pop()], 1), time), text)
            if n in (1, 3):
                x = self.enlarge[n // 2](functional.interpolate(x, scale_factor=2.0))
        return self.last(x)


class VaeDecoder(nn.Module):
    """Stable Diffusion's decoder, from a latent to a picture of eight times its side."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 512, 3, padding=1), _Residual(512, 512))
        self.norm, self.attention = nn.GroupNorm(32, 512), _Attention(512, 1, 512)
        layers: list[nn.Module] = [_Residual(512, 512)]
        for before, after in itertools.pairwise((512, 512, 512, 256, 128)):
            layers += [_Residual(before, after), _Residual(after, after), _Residual(after, after)]
            layers += [nn.Upsample(scale_factor=2.0), nn.Conv2d(after, after, 3, padding=1)] * (after > 128)
        self.rest = nn.Sequential(*layers, nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 3, 3, padding=1))

    def forward(self, latent):
        x = self.first(latent)
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        return self.rest(x + self.attention(tokens, tokens).transpose(1, 2).reshape(x.shape))
