"""Makes wgpu-py's first use of each C type cheap, which is otherwise half of a start."""

import copy
import re
from typing import Any


def parse_briefly(ffi: Any) -> None:
    """To parse the name of one type, cffi declares all the header's 400 again. Have it declare those named alone."""
    parser = ffi._parser

    def parse(source: str) -> Any:
        keys = (f"typedef {word}" for word in re.findall(r"\w+", source))
        brief = copy.copy(parser)
        brief._declarations = {key: parser._declarations[key] for key in keys if key in parser._declarations}
        return type(parser)._parse(brief, source)

    parser._parse = parse
