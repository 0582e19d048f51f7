"""Comparison, rounding, roots and remainders of floats, and arithmetic that keeps its rounding error."""

SOURCE = """
bool isfinite_float(float x) {
    return !(isnan_float(x) || isinf_float(x));
}

bool unordered_float(float a, float b) {
    // An `||` would be a branch in WGSL, and SwiftShader takes exponential time over a chain of those.
    return isnan_float(a) ? true : isnan_float(b);
}

bool lt_float(float a, float b) {
    return (a < b) && !unordered_float(a, b);
}

bool le_float(float a, float b) {
    return (a <= b) && !unordered_float(a, b);
}

bool eq_float(float a, float b) {
    return (a == b) && !unordered_float(a, b);
}

float max_float(float a, float b) {
    return unordered_float(a, b) ? nan_float() : max(a, b);
}

float min_float(float a, float b) {
    return unordered_float(a, b) ? nan_float() : min(a, b);
}

// x times two to the n, for a whole n from -252 to 254.
float scale_float(float x, float n) {
    float first = clamp(n, -126.0, 127.0);
    return opaque_float(x * pow2_float(n - first)) * pow2_float(first);
}

// The leading 12 bits, so that products of halves are exact. For x below 1e34.
float upper_half_float(float x) {
    float spread = opaque_float(x * 4097.0);
    return opaque_float(spread - opaque_float(spread - x));
}

// The rounded sum, and what the rounding lost.
vec2 exact_sum_float(float a, float b) {
    float total = opaque_float(a + b);
    float b_part = opaque_float(total - a);
    float a_part = opaque_float(total - b_part);
    return vec2(total, opaque_float(a - a_part) + opaque_float(b - b_part));
}

// c - a * b without the product's rounding error, for c close to that product.
float residual_float(float a, float b, float c) {
    float a_high = upper_half_float(a);
    float b_high = upper_half_float(b);
    float a_low = opaque_float(a - a_high);
    float b_low = opaque_float(b - b_high);
    float rest = opaque_float(c - a_high * b_high);
    rest = opaque_float(rest - a_high * b_low);
    rest = opaque_float(rest - a_low * b_high);
    return rest - a_low * b_low;
}

// One Newton step makes the roots of squares exact.
float sqrt_float(float x) {
    float root = opaque_float(sqrt(x));
    float refined = root + residual_float(root, root, x) * opaque_float(0.5 / root);
    float result = ((x > 1e-30) && (x < 1e38)) ? refined : root;
    result = ((x == 0.0) || isinf_float(x)) ? x : result;
    return ((x < 0.0) || isnan_float(x)) ? nan_float() : result;
}

float trunc_float(float x) {
    return copysign_float(floor(abs(x)), x);
}

// Rounds to the spacing of the floats above `anchor`, a power of two that is not below abs(x). Ties go to even.
float snap_float(float x, float anchor) {
    return copysign_float(opaque_float(abs(x) + anchor) - anchor, x);
}

float round_float(float x) {
    return (abs(x) < 8388608.0) ? snap_float(x, 8388608.0) : x;
}

float round_float16_float(float x) {
    float anchor = max(binade_float(x), 6.103515625e-5) * 8192.0;
    float result = copysign_float((abs(x) < 65520.0) ? (opaque_float(abs(x) + anchor) - anchor) : infinity_float(), x);
    return isnan_float(x) ? x : result;
}

float round_bfloat16_float(float x) {
    float result = scale_float(snap_float(mantissa_float(x), 65536.0), exponent_float(x));
    return (isfinite_float(x) && (x != 0.0)) ? copysign_float(result, x) : x;
}

// Long division of the mantissas, 11 bits a step, in which every product is exact.
float rem_float(float a, float b) {
    if (!isfinite_float(a) || isnan_float(b) || (b == 0.0)) {
        return nan_float();
    }
    if (abs(a) < abs(b)) {
        return a;
    }
    float divisor = mantissa_float(b) * 8388608.0;
    float high = opaque_float(floor(divisor / 4096.0) * 4096.0);
    float low = opaque_float(divisor - high);
    float rest = mantissa_float(a) * 8388608.0;
    float bits_left = exponent_float(a) - exponent_float(b);
    for (int i = 0; i < 26; i++) {
        float bits = min(bits_left, 11.0);
        rest = opaque_float(rest * pow2_float(bits));
        float digit = floor(rest / divisor + 0.5);
        rest = opaque_float(opaque_float(rest - digit * high) - digit * low);
        bits_left = bits_left - bits;
        if (bits_left <= 0.0) {
            break;
        }
    }
    rest = (rest < 0.0) ? (rest + divisor) : rest;
    return copysign_float(scale_float(rest, exponent_float(b) - 23.0), a);
}

float mod_float(float a, float b) {
    float rest = rem_float(a, b);
    float result = (signbit_float(a) == signbit_float(b)) ? rest : (rest + b);
    return eq_float(rest, 0.0) ? copysign_float(rest, b) : result;
}
"""
