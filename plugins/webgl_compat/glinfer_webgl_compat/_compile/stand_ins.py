"""GLSL functions for encodings, and those that stand in for what GLSL ES 1.00 lacks."""

import re


def _by_name(source: str) -> dict[str, str]:
    return {re.findall(r"^\w+ (\w+)\(", text, re.MULTILINE)[0]: text for text in source.strip().split("\n\n")}


MODERN = _by_name("""
uint opaque_zero() {
    return uint(opaque.x);
}

float lane_of(vec4 texel, int lane) {
    vec2 pair = lane < 2 ? texel.xy : texel.zw;
    return (lane == 0 || lane == 2) ? pair.x : pair.y;
}

vec4 bytes_from_float(float x) {
    return vec4((uvec4(floatBitsToUint(x)) >> uvec4(0u, 8u, 16u, 24u)) & 255u) / 255.0;
}

float float_from_bytes(vec4 texel) {
    uvec4 bytes = uvec4(texel * 255.0 + 0.5) << uvec4(0u, 8u, 16u, 24u);
    return uintBitsToFloat(bytes.x | bytes.y | bytes.z | bytes.w);
}
""")

# These take the place of the library's functions that look at a float's bits.
_FLOATS = """
float opaque_float(float x) {
    // A product with 1 would still be regrouped.
    return opaque.y > 0.0 ? x : opaque.x;
}

float subnormal_float(float units) {
    return 0.0;
}

float infinity_float() {
    return opaque.z;
}

float nan_float() {
    return opaque.w;
}

bool isnan_float(float x) {
    // A compiler would take x != x to be false.
    return x != opaque_float(x);
}

bool isinf_float(float x) {
    return abs(x) == opaque.z;
}

bool signbit_float(float x) {
    return x < 0.0 || (x == 0.0 && opaque.y / x < 0.0);
}

float copysign_float(float x, float y) {
    return abs(x) * (signbit_float(y) ? -opaque.y : opaque.y);
}

float pow2_float(float n) {
    return opaque_float(exp2(n));
}

float exponent_float(float x) {
    float guess = clamp(floor(log2(abs(x))), -126.0, 127.0);
    float power = pow2_float(guess);
    return x == 0.0 ? -276.0 : guess + float(abs(x) >= 2.0 * power) - float(abs(x) < power);
}

float binade_float(float x) {
    return pow2_float(max(exponent_float(x), -126.0));
}

float mantissa_float(float x) {
    // In view, a later factor could be applied first, and overflow.
    return opaque_float(scale_float(abs(x), -exponent_float(x)));
}

float div_float(float a, float b) {
    // The reciprocal of a huge divisor would be flushed to zero.
    float scale = abs(b) > 1e30 ? 0.25 : 1.0;
    float quotient = opaque_float(opaque_float(a * scale) / opaque_float(b * scale));
    float corrected = quotient + opaque_float(residual_float(quotient, b, a)) * opaque_float(1.0 / b);
    vec3 sizes = abs(vec3(a, b, quotient));
    bool is_ordinary = all(greaterThan(sizes, vec3(1e-30))) && all(lessThan(sizes, vec3(1e30)));
    return is_ordinary ? corrected : quotient;
}

vec3 bytes_of(float whole) {
    vec3 shifted = floor(whole * vec3(1.0, 1.0 / 256.0, 1.0 / 65536.0));
    return shifted - 256.0 * vec3(shifted.yz, 0.0);
}

vec4 bytes_from_float(float x) {
    vec2 fields = vec2((mantissa_float(x) - 1.0) * 8388608.0, exponent_float(x) + 127.0);
    if (abs(x) < 1.17549435e-38) fields = vec2(0.0);
    if (isinf_float(x)) fields = vec2(0.0, 255.0);
    if (isnan_float(x)) fields = vec2(4194304.0, 255.0);
    float high = floor(fields.y * 0.5);
    float last = high + 128.0 * float(signbit_float(x));
    return vec4(bytes_of(fields.x + 8388608.0 * (fields.y - 2.0 * high)), last) / 255.0;
}

float float_from_bytes(vec4 texel) {
    vec4 bytes = floor(texel * 255.0 + 0.5);
    vec2 top = step(128.0, bytes.zw);
    bytes.zw -= 128.0 * top;
    float mantissa = dot(bytes.xyz, vec3(1.0, 256.0, 65536.0));
    float exponent = 2.0 * bytes.w + top.x;
    // In view, the whole mantissa could be scaled before it is divided, and overflow.
    float size = exponent == 0.0 ? 0.0 : opaque_float(1.0 + mantissa / 8388608.0) * pow2_float(exponent - 127.0);
    if (exponent == 255.0) size = mantissa == 0.0 ? opaque.z : opaque.w;
    return top.y > 0.0 ? -size : size;
}
"""

_INTEGERS = """
void watch(float estimate, float below) {
    inexact = inexact || estimate <= below || estimate >= 16777216.0;
}

float power_estimate(float base, float exponent) {
    return abs(base) < 2.0 ? 1.0 : exp2(min(exponent * log2(abs(base)), 64.0)) * 1.0001;
}

int floordiv_int(int a, int b) {
    // The division may be done in floats, and then be one off. The divisor is positive.
    int quotient = a / b;
    int rest = a - quotient * b;
    return quotient + int(rest >= b) - int(rest < 0);
}

int remainder_int(int a, int b) {
    return a - floordiv_int(a, b) * b;
}

int wrap_int(int x, int least, int count) {
    return remainder_int(x - least, count) + least;
}

int neg_int(int x) {
    return -x;
}

int not_int(int x) {
    return -1 - x;
}

int abs_int(int x) {
    return x < 0 ? -x : x;
}

int min_int(int a, int b) {
    return a < b ? a : b;
}

int max_int(int a, int b) {
    return a > b ? a : b;
}

int div_int(int a, int b) {
    int size = b == 0 ? 0 : floordiv_int(abs_int(a), max_int(abs_int(b), 1));
    return (a < 0) == (b < 0) ? size : -size;
}

int rem_int(int a, int b) {
    return b == 0 ? 0 : a - div_int(a, b) * b;
}

int mod_int(int a, int b) {
    int rest = rem_int(a, b);
    return (rest != 0 && (rest < 0) != (b < 0)) ? rest + b : rest;
}

int pow_int(int base, int exponent) {
    if (abs_int(base) == 1) return remainder_int(exponent, 2) == 0 ? 1 : base;
    int power = exponent < 0 ? 0 : 1;
    for (int done = 0; done < 24; done++) {
        power *= done < exponent ? base : 1;
    }
    return power;
}

int shl_int(int x, int count) {
    return count < 0 ? 0 : x * pow_int(2, count);
}

int shr_int(int x, int count) {
    return floordiv_int(x, pow_int(2, count < 0 ? 24 : count));
}

int and_int(int a, int b) {
    int result = 0;
    int weight = 1;
    for (int bit = 0; bit < 24; bit++) {
        result += weight * remainder_int(a, 2) * remainder_int(b, 2);
        a = floordiv_int(a, 2);
        b = floordiv_int(b, 2);
        weight *= 2;
    }
    return (a < 0 && b < 0) ? result - weight : result;
}

int or_int(int a, int b) {
    return a + (b - and_int(a, b));
}

int xor_int(int a, int b) {
    int both = and_int(a, b);
    return (a - both) + (b - both);
}
"""

ES_100 = _by_name(_FLOATS) | _by_name(_INTEGERS)
