"""The functions that printed code calls, which give NumPy's results where a shader's built-ins do not.

Compilers regroup sums, assume that nothing is NaN, and approximate division and every transcendental function. So
special values are found by their bits, and a rounding that matters is hidden behind `opaque_float`. Most devices flush
subnormal floats, so here too one may count as zero, as an operand or as a result.

The text keeps to a subset of GLSL that can be turned into WGSL line by line: one statement a line, braces always, one
initialised declaration a statement, unsigned shift counts, parentheses around mixed operators, and a ternary only as a
whole right side. There are no overloads, arrays, macros, implicit conversions or assignments to parameters.

The kernel set supplies `uint opaque_zero()`: a uniform that is 0. Functions of floats alone are also GLSL ES 1.00, but
for those in `float_bits`, which such a dialect replaces: opaque_float, infinity_float, nan_float, subnormal_float,
isnan_float, isinf_float, signbit_float, copysign_float, pow2_float, exponent_float, mantissa_float and div_float.
"""

import functools
import re

from glinfer.codegen.library import exponentials, float_bits, floats, integers, pairs, trigonometry

_SOURCE = "".join(part.SOURCE for part in (float_bits, floats, exponentials, trigonometry, integers, pairs))
_FUNCTION = re.compile(r"^\w+ (\w+)\(.*?^}", re.MULTILINE | re.DOTALL)

LIBRARY = {match[1]: match[0] for match in _FUNCTION.finditer(re.sub(r"(?m)^ *//.*\n", "", _SOURCE))}


@functools.cache
def iterations_of(name: str) -> int:
    """The most loop iterations in one call of a function, counting each loop's last test. No loops are nested."""
    body = LIBRARY.get(name, "").partition("{")[2]
    own = sum(int(count) + 1 for count in re.findall(r"i < (\d+); i\+\+", body))
    return own + sum(iterations_of(callee) for callee in re.findall(r"(\w+)\(", body))
