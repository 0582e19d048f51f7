"""The functions that printed code calls."""

import re

_SOURCE = """
float infinity_float() {
    return uintBitsToFloat(2139095040u | opaque_zero());
}

float nan_float() {
    return uintBitsToFloat(2143289344u | opaque_zero());
}

bool isnan_float(float x) {
    return (floatBitsToUint(x) & 2147483647u) > 2139095040u;
}

bool isinf_float(float x) {
    return (floatBitsToUint(x) & 2147483647u) == 2139095040u;
}

float max_float(float a, float b) {
    return (a > b || isnan_float(a)) ? a : b;
}

float min_float(float a, float b) {
    return (a < b || isnan_float(a)) ? a : b;
}

float div_float(float a, float b) {
    return a / b;
}

float sqrt_float(float x) {
    return sqrt(x);
}

float exp_float(float x) {
    return exp(x);
}

float tanh_float(float x) {
    float e = exp(-2.0 * abs(x));
    return sign(x) * (1.0 - e) / (1.0 + e);
}

float sigmoid_float(float x) {
    return 1.0 / (1.0 + exp(-x));
}

float erf_float(float x) {
    float t = 1.0 / (1.0 + 0.3275911 * abs(x));
    float series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return sign(x) * (1.0 - series * exp(-x * x));
}

int mod_int(int a, int b) {
    return a - b * floordiv_int(a, b);
}

int floordiv_int(int a, int b) {
    return a < 0 ? -1 - int(uint(-1 - a) / uint(b)) : int(uint(a) / uint(b));
}

uvec2 wide_from_int(int x) {
    return uvec2(uint(x), uint(x >> 31u));
}

float float_from_int64(uvec2 x) {
    return float(int(x.x));
}

bool bool_from_int64(uvec2 x) {
    return (x.x | x.y) != 0u;
}
"""

LIBRARY = {re.findall(r"(\w+)\(", text)[0]: text for text in _SOURCE.strip().split("\n\n")}
