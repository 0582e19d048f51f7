"""The built-in subcommands and their arguments."""

import argparse
import contextlib
import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from glinfer._registry import installed
from glinfer.hooks import Command


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, equals, sizes = text.rpartition("=")
    parts = sizes.strip("[]() ").replace("x", " ").replace(",", " ").split()
    if not (equals or parts) or not all(part.isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"expected NAME=1,3,224,224, not {text!r}")
    return name, tuple(map(int, parts))


def size_range(text: str) -> tuple[str, tuple[int, int]]:
    name, _, sizes = text.rpartition("=")
    low, colon, high = sizes.partition(":")
    if not (name and low.isdecimal() and (high.isdecimal() or not colon)):
        raise argparse.ArgumentTypeError(f"expected NAME=1:512, not {text!r}")
    return name, (int(low), int(high or low))


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    with contextlib.suppress(ValueError):
        return name, json.loads({"True": "true", "False": "false"}.get(value, value))
    return name, value


def _limit(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if not value.isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=NUMBER, not {text!r}")
    return name, int(value)


def _output_file(text: str) -> Path:
    if not text.endswith((".npy", ".npz")):
        raise argparse.ArgumentTypeError(f"expected a name that ends in .npy or .npz, not {text!r}")
    return Path(text)


def _json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _repeated(parser: argparse.ArgumentParser, *flags: str, **settings: Any) -> None:
    parser.add_argument(*flags, action="append", default=[], **settings)


def _model(parser: argparse.ArgumentParser) -> None:
    _repeated(parser, "-i", "--input", metavar="[NAME=]FILE", help="one input in an .npy file, or several in an .npz")
    _repeated(parser, "--shape", type=_shape, metavar="[NAME=]1,3,224,224", help="generate an input of this shape")
    _session(parser)


def _prepare(parser: argparse.ArgumentParser) -> None:
    _repeated(parser, "--size", type=size_range, metavar="NAME=LOW:HIGH", help="the range of one of the model's axes")
    _session(parser)


def _session(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a .onnx or .ort file")
    parser.add_argument("--backend", default="auto", help="one of those that `glinfer devices` lists (default: auto)")
    parser.add_argument("--device", help="a device's index, or part of its name")
    _repeated(
        parser, "--option", type=_option, metavar="NAME=VALUE", help="a session option, such as precision=float16"
    )
    parser.add_argument("--no-host-fallback", action="store_true", help="fail if a node would run on the host")
    _json(parser)


def _run(parser: argparse.ArgumentParser) -> None:
    _model(parser)
    parser.add_argument(
        "-o", "--output", type=_output_file, metavar="FILE", help="save the outputs (.npz) or one (.npy)"
    )
    parser.add_argument("--only", action="append", metavar="NAME", help="compute only this output")


def _inspect(parser: argparse.ArgumentParser) -> None:
    _model(parser)
    parser.add_argument("--shaders", type=Path, metavar="DIR", help="write each launch's shader into this folder")


def _profile(parser: argparse.ArgumentParser) -> None:
    _model(parser)
    parser.add_argument("--runs", type=int, default=5, help="take the median of this many runs (default: 5)")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write a trace that Perfetto opens")


def _check(parser: argparse.ArgumentParser) -> None:
    _model(parser)
    parser.add_argument("--oracle", help="onnxruntime (the default if it is installed), reference or numpy")
    parser.add_argument("--tolerance", type=float, help="relative L2 error (default: 1e-4, or 1e-2 for half floats)")


def _bench(parser: argparse.ArgumentParser) -> None:
    _model(parser)
    parser.add_argument("--runs", type=int, default=20, help="how many warm runs to time (default: 20)")


def _tune(parser: argparse.ArgumentParser) -> None:
    _model(parser)
    parser.add_argument("--trials", type=int, default=12, help="how many choices to try for each kernel (default: 12)")


def _export(parser: argparse.ArgumentParser) -> None:
    targets = installed().export_targets.values()
    names = ", ".join(target.name + " (the default)" * target.is_default for target in targets)
    limits = ", ".join(dict.fromkeys(name for target in targets for name in target.limits))
    parser.add_argument("model", type=Path, help="a .onnx or .ort file")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write")
    parser.add_argument("--target", help=f"{names}; or auto, for the best that a browser has")
    _repeated(parser, "--shape", type=_shape, metavar="NAME=1,3,224,224", help="an input's shape")
    _repeated(parser, "--size", type=size_range, metavar="NAME=LOW:HIGH", help="leave one of the model's axes free")
    _repeated(parser, "--only", metavar="NAME", help="cut the graph at this value, which becomes an output")
    parser.add_argument(
        "--precision", choices=("float32", "float16"), default="float32", help="how large tensors are stored"
    )
    _repeated(parser, "--limit", type=_limit, metavar="NAME=NUMBER", help=f"plan for a smaller device: {limits}")


def _command(module: str, name: str, add_arguments: Callable[[argparse.ArgumentParser], None], summary: str) -> Command:
    """The subcommand that is the function `name` of a module, which is imported only when it runs."""

    def run(arguments: argparse.Namespace) -> int:
        return getattr(importlib.import_module(f"glinfer._cli.{module}"), name)(arguments) or 0

    return Command(name, summary, add_arguments, run)


COMMANDS = (
    _command("models", "run", _run, "run a model on .npy or .npz files"),
    _command("models", "inspect", _inspect, "show where each node runs and why, what was fused, and the memory"),
    _command("models", "profile", _profile, "time each kernel on the device"),
    _command("models", "check", _check, "compare with an oracle, and name the first node that differs"),
    _command("models", "bench", _bench, "time loading, the first run and warm runs"),
    _command("models", "tune", _tune, "find this device's fastest kernels for a model, and remember them"),
    _command("models", "prepare", _prepare, "plan and compile a model now, so that later processes start at once"),
    _command("exports", "export", _export, "write a model as a folder that runs in a browser"),
    _command("system", "devices", _json, "list the devices of each backend"),
    _command("system", "plugins", _json, "list what each plugin adds, and why any failed to load"),
    _command("doctor", "doctor", _json, "report drivers, limits and what to install, for a bug report"),
)
