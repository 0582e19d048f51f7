"""Lists the public API. `public_api.json` is what this printed for release bea7516."""

import dataclasses
import importlib
import inspect
import json

MODULES = [
    "glinfer", "glinfer.backend", "glinfer.codegen", "glinfer.contracts", "glinfer.diagnostics", "glinfer.dtypes",
    "glinfer.errors", "glinfer.hooks", "glinfer.ir", "glinfer.layout", "glinfer.onnx_backend", "glinfer.ort",
    "glinfer.tensor", "glinfer.testing", "glinfer_webgl_compat", "glinfer_wgpu_gl",
]  # fmt: skip


def parameters(function):
    """Each parameter as it is written, but with `=` in the place of its default."""
    marks = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    marks |= {inspect.Parameter.KEYWORD_ONLY: "keyword "}
    listed = [p for p in inspect.signature(function).parameters.values() if not p.name.startswith("_")]
    return [marks.get(p.kind, "") + p.name + "=" * (p.default is not p.empty) for p in listed]


def _is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("glinfer")


def _members(owner):
    fields = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    own = [name for base in owner.__mro__ if _is_ours(base) for name in vars(base)]
    return [name for name in dict.fromkeys(fields + own) if name == "__init__" or not name.startswith("_")]


def describe():
    """Each public name, with its parameters if it is a function."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        defined = [name for name, x in vars(module).items() if getattr(x, "__module__", None) == module.__name__]
        constants = [name for name in vars(module) if name.isupper() and name != "TYPE_CHECKING"]
        for name in getattr(module, "__all__", [name for name in defined + constants if not name.startswith("_")]):
            value = getattr(module, name)
            found[f"{module.__name__}:{name}"] = value
            if inspect.isclass(value):
                found |= {f"{module.__name__}:{name}.{m}": getattr(value, m, None) for m in _members(value)}
    return {name: parameters(x) if inspect.isfunction(x) else None for name, x in sorted(found.items())}


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(x)}" for name, x in describe().items()) + "\n}")
