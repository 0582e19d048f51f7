"""Speeds up wgpu-py's first use of each C type, which is otherwise half of a start.

To parse the name of one type, cffi declares all of the header's 400 typedefs again. This replaces a private method on
the parser of wgpu-py's FFI object, and on no other, so that it declares only those that the name mentions. Only speed
depends on it: with a cffi whose parser is built otherwise, cffi's own method does the work.
"""

import copy
import re
from typing import Any


def parse_briefly(ffi: Any) -> None:
    """Patch the parser of one FFI object, if it has the method."""
    parser: Any = getattr(ffi, "_parser", None)
    original = getattr(parser, "_parse", None)
    if original is None:
        return

    def parse(*arguments: Any, **keywords: Any) -> Any:
        try:
            keys = (f"typedef {word}" for word in re.findall(r"\w+", arguments[0]))
            brief = copy.copy(parser)
            brief._declarations = {key: parser._declarations[key] for key in keys if key in parser._declarations}
            return type(parser)._parse(brief, *arguments, **keywords)
        except Exception:
            return original(*arguments, **keywords)

    parser._parse = parse
