"""Cheaper forms of the library's functions, for where their last bits cannot show."""

from glinfer.codegen import Printer

#: The device's own functions, which are good to far more bits than a half has.
_FOR_HALVES = {
    "div_float": "float div_float(float a, float b) {\n    return a / b;\n}",
    "exp_float": "float exp_float(float x) {\n    return exp(x);\n}",
    "sqrt_float": "float sqrt_float(float x) {\n    return sqrt(x);\n}",
    "erf_float": """float erf_float(float x) {
    float t = min(abs(x), 4.0);
    float tail = exp2(t * (-1.6279082 + t * (-0.9183765 + t * (-0.148937 + t * (0.029797355 + t * -0.0029961376)))));
    return isnan_float(x) ? x : ((x < 0.0) ? (tail - 1.0) : (1.0 - tail));
}""",
}


def for_halves(code: str) -> str:
    """The code of a smooth function whose result is stored as a half, with the cheaper functions."""
    for name, cheaper in _FOR_HALVES.items():
        code = code.replace(Printer.library[name], cheaper)
    return code
