"""`glinfer export`: a model as a folder that a web page can run. Nothing heavy is imported until it runs."""

import argparse
import re
from pathlib import Path

from glinfer.hooks import Command


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, equals, sizes = text.rpartition("=")
    parts = re.sub("[x,]", " ", sizes.strip("[]() ")).split()
    if not equals or not all(part.isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"expected NAME=1,3,224,224, not {text!r}")
    return name, tuple(map(int, parts))


def _limit(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if not value.isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=NUMBER, not {text!r}")
    return name, int(value)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a .onnx or .ort file")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write")
    parser.add_argument("--target", choices=("webgl1", "webgl2"), default="webgl2", help="default: webgl2")
    parser.add_argument(
        "--shape", type=_shape, action="append", default=[], metavar="NAME=1,3,224,224", help="an input's shape"
    )
    parser.add_argument(
        "--limit",
        type=_limit,
        action="append",
        default=[],
        metavar="NAME=NUMBER",
        help="plan for a smaller device: max_texture_size, samplers, render_targets, float_targets, float_textures",
    )


def _run(arguments: argparse.Namespace) -> int:
    from glinfer_webgl_compat._export.bundle import bundle
    from glinfer_webgl_compat._export.folder import write_folder

    files = bundle(arguments.model, arguments.target, dict(arguments.shape), dict(arguments.limit))
    for path in write_folder(arguments.output, files):
        print(f"wrote {path} ({len(files[path.name]):,} bytes)")
    return 0


EXPORT = Command("export", "Write a model as a folder that runs in a browser, on WebGL.", _add_arguments, _run)
