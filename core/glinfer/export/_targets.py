"""What a plugin supplies so that models can be exported to one browser API."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

from glinfer import dtypes
from glinfer.backend import ProgramDevice
from glinfer.dtypes import DType
from glinfer.export._store import Store
from glinfer.program import CompiledModel

_LITERAL_OR_SPACE = re.compile(
    r"""(?P<literal>(["'`])(?:\\.|(?!\2).)*\2)|(?:\s|//[^\n]*|/\*.*?\*/)+""",
    re.DOTALL,
)

#: Compiles the model that is being exported, for a device.
Compile = Callable[[ProgramDevice], CompiledModel]


class Variant(NamedTuple):
    """The model, compiled for one class of devices. `needs` is JSON, by which the executor knows that class."""

    model: CompiledModel
    needs: Mapping[str, Any]


class ExportTarget(ABC):
    """A choice of `glinfer export --target`: it compiles Programs, and has the JavaScript that replays them."""

    name: str
    #: `--target auto` tries the targets of higher priority first, and leaves out those with None.
    priority: int | None = None
    is_default = False
    #: Whether it takes `--size`.
    has_free_sizes = True
    #: The names that `--limit` takes.
    limits: tuple[str, ...] = ()
    #: The most bytes of weights in one file, a multiple of 16. With None they are all in one.
    file_bytes: int | None = None

    @abstractmethod
    def variants(self, compile: Compile, limits: Mapping[str, int], precision: str) -> Iterable[Variant]:
        """The model for each class of devices, the fastest first."""

    @abstractmethod
    def describe(self, programs: Sequence[Any], store: Store) -> dict[str, Any]:
        """A variant's Programs as JSON, for the executor. Shaders, formulas and weights go into `store`."""

    @abstractmethod
    def executor(self) -> str:
        """JavaScript from `linked`. Its default export takes `{ name, variants, shaders, canvas }`, and gives an
        executor that has the chosen `variant`, and these methods:

        `prepare(weights)` compiles, and asks for its spans of the weights. `run(program, at, inputs)` gives a
        Program's output values, where `at` evaluates a formula. `read(values)` waits for the device, and brings values
        to the host. `capture(picture)` and `render(value, layout)` move pictures in and out. `checkAlive()` throws
        once the device is lost, `trim()` follows each run, and `close()` frees everything.
        """


def linked(package: str, *modules: str) -> str:
    """Some of a package's JavaScript modules as one scope, in which each sees the others' names and the runtime's.

    Comments and needless spaces are left out. The modules may have no regular expressions or nested templates.
    """
    text = "\n".join(files(package).joinpath(module).read_text(encoding="utf-8") for module in modules)
    text = re.sub(r'^import [^;]*";$|^export (?!default )', "", text, flags=re.MULTILINE)
    return _LITERAL_OR_SPACE.sub(lambda match: _shortened(match, text), text)


def _shortened(match: re.Match[str], text: str) -> str:
    if match["literal"]:
        return match[0]
    neighbours = text[match.start() - 1 : match.start()] + text[match.end() : match.end() + 1]
    if "\n" in match[0] and neighbours[:1] not in "{([,":  # lines are kept, for a stack trace
        return "\n"
    return " " if re.fullmatch(r"[\w$#]{2}|[-+]{2}", neighbours) else ""


def type_name(dtype: DType) -> str:
    """The type in which JavaScript holds a tensor. It has no arrays of the narrow ones, so they are widened."""
    return str(dtypes.compute_type(dtype))
