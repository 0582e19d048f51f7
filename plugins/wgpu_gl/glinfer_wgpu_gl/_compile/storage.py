"""The shader code that reads and writes the elements of a buffer in each format."""

from collections.abc import Callable, Iterator, Sequence

from glinfer import dtypes
from glinfer.dtypes import DType
from glinfer_wgpu_gl._format import HALF, Format

_SCALARS = {"f": "float", "i": "int", "u": "uint", "b": "uint"}
_VECTORS = {"float": "vec4", "int": "ivec4", "uint": "uvec4"}


def scalar_type(dtype: DType) -> str:
    """The shader type in which an element is loaded and stored. A bool is 0 or 1."""
    return "uvec2" if dtype.itemsize == 8 else _SCALARS[dtypes.compute_type(dtype).kind]


def vector_type(dtype: DType) -> str | None:
    return _VECTORS.get(scalar_type(dtype))


def element_type(form: Format, in_quads: bool) -> tuple[str, int]:
    """The type of the buffer's array in a shader, and its bytes."""
    if form.bits == 32 and in_quads:
        return _VECTORS[scalar_type(form.dtype)], 16
    if form.bits == 64 or (form.bits == 16 and in_quads):
        return "uvec2", 8
    return scalar_type(form.dtype) if form.bits == 32 else "uint", 4


def read_one(form: Format, word: str, in_quads: bool) -> list[str]:
    """Statements that return element `i`, given the function that reads the array."""
    if form.bits >= 32:
        return [f"return {word}(i >> 2u)[i & 3];" if in_quads else f"return {word}(i);"]
    per_word = 32 // form.bits
    fetch = (
        f"{word}(i >> 2u)[(i >> 1u) & 1]"
        if form.bits == 16 and in_quads
        else f"{word}(i >> {per_word.bit_length() - 1}u)"
    )
    return [f"uint bits = {fetch} >> uint((i & {per_word - 1}) * {form.bits});", f"return {_decoded(form, 'bits')};"]


def read_quad(form: Format, word: str) -> list[str]:
    """Statements that return elements `4 * i` to `4 * i + 3`."""
    if form.bits == 32:
        return [f"return {word}(i);"]
    if form.bits == 16:
        start, fields = f"uvec2 bits = {word}(i);", ["bits.x", "(bits.x >> 16u)", "bits.y", "(bits.y >> 16u)"]
    else:
        quads = 8 // form.bits
        start = f"uint bits = {word}(i >> {quads.bit_length() - 1}u) >> uint((i & {quads - 1}) * {4 * form.bits});"
        fields = [f"(bits >> {lane * form.bits}u)" for lane in range(4)]
    return [start, f"return {vector_type(form.dtype)}({', '.join(_decoded(form, field) for field in fields)});"]


def encoded_quad(form: Format, value: str) -> str:
    if form.bits == 32:
        return value
    if form.bits == 8:
        return " | ".join(f"((uint({value}.{lane}) & 255u) << {8 * n}u)" for n, lane in enumerate("xyzw"))
    return f"uvec2(packHalf2x16({value}.xy), packHalf2x16({value}.zw))"


def as_halves(*quads: str) -> str:
    """Code for the uvec4 that holds two vectors of floats as halves."""
    return f"uvec4({', '.join(f'packHalf2x16({quad}.{pair})' for quad in quads for pair in ('xy', 'zw'))})"


def as_bytes(quads: Sequence[str]) -> str:
    """Code for the uvec4 that holds four vectors of integers as bytes."""
    return f"uvec4({', '.join(encoded_quad(Format(dtypes.UINT8), quad) for quad in quads)})"


def read_functions(
    name: str, form: Format, dtype: DType, uses: set[str], read: Callable[[str, int], list[str]], *, is_aligned: bool
) -> Iterator[tuple[str, list[str]]]:
    """The header and the statements of each function through which a shader reads a tensor.

    `uses` are the endings of the functions that it calls. `read` gives the statements that return element `i` of the
    buffer as an array of a type with so many bytes. `is_aligned` says whether it can be an array of 16 bytes.
    """
    is_raw = is_aligned and ((form == HALF and "halves" in uses) or (form.bits == 8 and "bytes" in uses))
    in_quads = "quad" in uses or (not is_raw and bool(uses & {"halves", "bytes"}))
    word, (element, size) = f"{name}_word", element_type(form, in_quads)
    if is_raw or "block" in uses:
        yield f"uvec4 {name}_block(int i)", read("uvec4", 16)
        part = [f"uvec4 block = {name}_block(i >> 1u);", "return (i & 1) == 0 ? block.xy : block.zw;"]
        if in_quads or "at" in uses:
            yield f"{element} {word}(int i)", part if size == 8 else [f"return {name}_block(i >> 2u)[i & 3];"]
    else:
        yield f"{element} {word}(int i)", read(element, size)
    if "at" in uses:
        yield f"{scalar_type(dtype)} {name}_at(int i)", read_one(form, word, in_quads)
    if in_quads:
        yield f"{vector_type(dtype)} {name}_quad(int i)", read_quad(form, word)
    for use in sorted(uses & {"halves", "bytes"}):
        quads = [f"quad{n}" for n in range(2 if use == "halves" else 4)]
        loads = [f"{vector_type(dtype)} {quad} = {name}_quad({len(quads)} * i + {n});" for n, quad in enumerate(quads)]
        converted = [*loads, f"return {as_halves(*quads) if use == 'halves' else as_bytes(quads)};"]
        yield f"uvec4 {name}_{use}(int i)", [f"return {name}_block(i);"] if is_raw else converted


def _decoded(form: Format, low_bits: str) -> str:
    if form.dtype == dtypes.FLOAT16:
        return f"unpackHalf2x16({low_bits}).x"
    if form.dtype == dtypes.BFLOAT16:
        return f"uintBitsToFloat({low_bits} << 16u)"
    if scalar_type(form.dtype) == "int":
        return f"int({low_bits} << {32 - form.bits}u) >> {32 - form.bits}u"
    return f"{low_bits} & {2**form.bits - 1}u"
