"""Parses a line of the kernels' language, a subset of GLSL, into a syntax tree that another dialect can print.

The tree has a node for each construct whose form differs between shading languages. All else stays a list of tokens.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from glinfer.errors import PluginError

TYPES = frozenset({"float", "int", "uint", "bool", *(f"{x}vec{n}" for x in ("", "i", "u") for n in (2, 3, 4))})
_TOKEN = re.compile(r"//.*|\s+|\w+|<<=?|>>=?|[-+*/%&|^<>=!]=|.")
_ASSIGNMENTS = frozenset({"return", "=", "<<=", ">>=", *(f"{operator}=" for operator in "+-*/%&|^")})
_CLOSING = {"(": ")", "[": "]"}


class Brackets(NamedTuple):
    opening: str
    inside: Tree
    closing: str


class Conditional(NamedTuple):
    condition: Tree
    yes: Tree
    no: Tree


class Variable(NamedTuple):
    """The start of a declaration: what follows it is its initialiser, if it has one."""

    kind: str
    name: str


class Function(NamedTuple):
    """The header of a function's definition."""

    kind: str
    name: str
    parameters: tuple[Variable, ...]


Node: TypeAlias = str | Brackets | Conditional | Variable | Function
Tree: TypeAlias = list[Node]


def parse(line: str) -> Tree:
    """The tree of one line. Spaces and any comment are among its tokens."""
    try:
        return _clauses(iter(_TOKEN.findall(line)), "")
    except ValueError:
        raise PluginError(f"a shader must have one statement a line, and this is none: {line.strip()}") from None


def _clauses(tokens: Iterator[str], closing: str) -> Tree:
    """What lies before a closing bracket, or the line's end: clauses, and the punctuation between them."""
    tree: Tree = []
    clause: Tree = []
    for token in tokens:
        if token == closing:
            break
        if token in (",", ";", "{", "}"):
            tree, clause = [*tree, *_clause(clause), token], []
        else:
            clause.append(Brackets(token, _clauses(tokens, end), end) if (end := _CLOSING.get(token)) else token)
    else:
        if closing:
            raise ValueError
    return tree + _clause(clause)


def _clause(nodes: Tree) -> Tree:
    match [(n, node) for n, node in enumerate(nodes[:8]) if not _is_space(node) and node != "const"]:
        case [(_, str(kind)), (_, str(name)), (end, Brackets("(", inside))] if kind in TYPES or kind == "void":
            parameters = tuple(node for node in inside if isinstance(node, Variable))
            return [*_indent(nodes), Function(kind, name, parameters), *nodes[end + 1 :]]
        case [(_, str(kind)), (end, str(name)), *_] if kind in TYPES and name.isidentifier():
            return [*_indent(nodes), Variable(kind, name), *_expression(nodes[end + 1 :])]
    return _expression(nodes)


def _expression(nodes: Tree) -> Tree:
    """An expression or an assignment. The conditional operator binds loosest, and from the right."""
    if "?" not in nodes:
        return nodes
    question = colon = nodes.index("?")
    while nodes[question : colon + 1].count("?") > nodes[question : colon + 1].count(":"):
        colon = nodes.index(":", colon + 1)
    start = max((n + 1 for n, x in enumerate(nodes[:question]) if isinstance(x, str) and x in _ASSIGNMENTS), default=0)
    parts = nodes[start:question], nodes[question + 1 : colon], nodes[colon + 1 :]
    return [*nodes[:start], *_indent(parts[0]), Conditional(*map(_expression, parts))]


def _is_space(node: Node) -> bool:
    return isinstance(node, str) and node.isspace()


def _indent(nodes: Tree) -> Tree:
    return nodes[:1] if nodes and _is_space(nodes[0]) else []
