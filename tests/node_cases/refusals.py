"""Reads from an operator's source what it refuses, so that the table of operators cannot drift from the code."""

import ast
import functools
import inspect
import sys


def refusals_of(contract):
    """The message of each UnsupportedError in an operator's function, and in those of its module that it uses.

    A helper that lowerings share may refuse values that this operator never passes, so of a lowering's helpers only
    the messages that name no value count.
    """
    function = getattr(contract.function, "func", contract.function)
    definitions = _definitions(function.__module__)
    waiting, messages = [function.__name__], []
    for name in waiting:
        for node in ast.walk(definitions[name]) if name in definitions else ():
            match node:
                case ast.Raise(exc=ast.Call(func=ast.Name(id="UnsupportedError"), args=[message])):
                    if isinstance(message, ast.Constant) or name == function.__name__ or contract.kind == "host":
                        messages.append(_text(message))
                case ast.Name(id=used) if used in definitions and used not in waiting:
                    waiting.append(used)
    return messages


@functools.cache
def _definitions(module):
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


def _text(message):
    """A message's words, with an ellipsis for each value that an f-string fills in."""
    parts = message.values if isinstance(message, ast.JoinedStr) else [message]
    return "".join(part.value if isinstance(part, ast.Constant) else "…" for part in parts)
