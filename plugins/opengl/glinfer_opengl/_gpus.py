"""Tells a GPU's kind from its name, since OpenGL has no query for it."""

import re
from typing import Literal

Kind = Literal["discrete", "integrated", "software"]

#: The first row that matches decides. Layers such as zink, d3d12, virgl and ANGLE quote the name of what is under them.
_KINDS: tuple[tuple[Kind, str], ...] = (
    ("software", r"llvmpipe|softpipe|lavapipe|swiftshader|swrast|software|basic render|gdi generic"),
    # NVIDIA's systems on a chip, as its own driver and as nouveau name them.
    ("integrated", r"tegra|/integrated|\bgb10\b|\bnv(ea|12b|13b)\b"),
    ("discrete", r"nvidia|geforce|quadro|nouveau|\bnv[0-9a-f]{2,3}\b"),
    # Some of AMD's APUs have names like those of its cards, such as "Radeon RX Vega 11 Graphics".
    ("integrated", r"vega ([3-9]|1[01])\b"),
    ("discrete", r"radeon (rx|pro|ai pro|vii|vega frontier|r9|r[57] m?\d{3}|(hd )?\d{3,4}x? series)\b"),
    ("discrete", r"firepro|instinct"),
    # Mesa calls a card that it has no name for "AMD Radeon Graphics", as it does an APU, but it adds the chip.
    ("discrete", r"\b(navi\d\d|gfx(90[068a]|94\d|101[0-2]|103[0-24]|110[0-2]|120\d)|vega(10|12|20|m)|polaris1\d)\b"),
    ("discrete", r"\b(sienna_cichlid|navy_flounder|dimgrey_cavefish|beige_goby|arcturus|aldebaran|fiji|tonga)\b"),
    ("discrete", r"\b(iceland|hawaii|bonaire|tahiti|pitcairn|verde|oland|hainan)\b"),
    # Intel's cards. "Arc Graphics", "Arc 140V" and "Arc B390" are parts of processors.
    ("discrete", r"\barc (pro )?(a|b(?!3\d0))\d|xe max|data center gpu|\((dg[12]|bmg)\b"),
)


def gpu_kind(vendor: str, renderer: str) -> Kind:
    """The kind of the GPU that has these GL_VENDOR and GL_RENDERER strings. One that is not known is integrated."""
    # Mesa ends the name of an AMD GPU with the kernel's release, which may hold any word.
    name = " ".join(re.sub(r"\((tm|r)\)|\bdrm \d.*", " ", f"{vendor} {renderer}".casefold()).split())
    return next((kind for kind, pattern in _KINDS if re.search(pattern, name)), "integrated")
