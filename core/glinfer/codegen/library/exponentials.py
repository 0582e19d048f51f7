"""Exponentials, logarithms and what is made from them. The polynomials are minimax fits on the ranges given.

ln 2 is 0.693145751953125 + 1.4286068e-6, where the first part is so short that its product with an exponent is exact.
"""

SOURCE = """
// e to the (high + low), for a high of at most 150 in size and a low near zero.
float exp_sum_float(float high, float low) {
    float n = floor(high * 1.442695 + 0.5);
    float reduced = opaque_float(high - n * 0.693145751953125);
    float correction = low - n * 1.4286068e-6;
    float r = reduced + correction;
    float series = 0.49999994 + r * (0.1666652 + r * (0.041668396 + r * (0.008368797 + r * 0.0013814431)));
    return scale_float(1.0 + opaque_float(reduced + opaque_float(correction + r * r * series)), n);
}

float exp_float(float x) {
    return isnan_float(x) ? x : exp_sum_float(clamp(x, -104.0, 89.0), 0.0);
}

float expm1_float(float x) {
    float series = 0.008332591 + x * (0.0013887556 + x * (0.00020102244 + x * 2.5133175e-5));
    series = 0.5 + x * (0.16666673 + x * (0.041666687 + x * series));
    return (abs(x) < 0.7) ? copysign_float(x + x * x * series, x) : (exp_float(x) - 1.0);
}

float sigmoid_float(float x) {
    float decay = exp_float(-abs(x));
    float above = (x < 0.0) ? decay : 1.0;
    return above / (1.0 + decay);
}

// The built-in exp2 will do here and in erf, since its error shrinks with the distance from 1.
float tanh_float(float x) {
    float z = x * x;
    float series = -0.33333284 + z * (0.13331491 + z * (-0.053743497 + z * (0.020650579 - z * 0.005717037)));
    float outer = 1.0 - 2.0 / (exp2(min(abs(x), 10.0) * 2.88539) + 1.0);
    float result = (abs(x) < 0.625) ? (x + x * z * series) : outer;
    return isnan_float(x) ? x : copysign_float(result, x);
}

float erf_float(float x) {
    float t = min(abs(x), 4.0);
    float z = t * t;
    float series = -0.026854444 + z * (0.005189535 + z * (-0.0008020841 + z * 7.889119e-5));
    series = 1.1283791 + z * (-0.37612626 + z * (0.112836 + z * series));
    float log_tail = -0.12786758 + t * (0.021318762 - t * 0.0016594967);
    log_tail = -0.0038556687 + t * (-1.6121185 + t * (-0.9442344 + t * log_tail));
    float result = (t < 1.0) ? (t * series) : (1.0 - exp2(log_tail));
    return isnan_float(x) ? x : copysign_float(result, x);
}

// Half of e to the abs(x), which is finite a little further than the whole.
float half_exp_float(float x) {
    return exp_sum_float(opaque_float(min(abs(x), 90.0) - 0.693145751953125), -1.4286068e-6);
}

float sinh_float(float x) {
    float z = x * x;
    float series = 0.16666667 + z * (0.008333333 + z * (0.0001984127 + z * (2.7557319e-6 + z * 2.5052108e-8)));
    float rising = half_exp_float(x);
    float result = (abs(x) < 1.0) ? (x + x * z * series) : (rising - 0.25 / min(rising, 1e30));
    return isnan_float(x) ? x : copysign_float(result, x);
}

float cosh_float(float x) {
    float rising = half_exp_float(x);
    return isnan_float(x) ? x : max(rising + 0.25 / min(rising, 1e30), 1.0);
}

// The (f, n) for which abs(x) is 1 + f times two to the n, with 1 + f within a factor of root 2 from 1.
vec2 log_parts_float(float x) {
    float mantissa = mantissa_float(x);
    float carry = (mantissa > 1.4142135) ? 1.0 : 0.0;
    return vec2(opaque_float(mantissa * (1.0 - 0.5 * carry) - 1.0), exponent_float(x) + carry);
}

// With s = f / (2 + f), log(1 + f) is s times 2 plus this function of s squared.
float log_series_float(float z) {
    return z * (0.6666667 + z * (0.4 + z * (0.2857143 + z * (0.22222222 + z * 0.18181819))));
}

float log_float(float x) {
    vec2 parts = log_parts_float(x);
    float s = parts.x / (2.0 + parts.x);
    float small = opaque_float(parts.y * 1.4286068e-6 - s * (parts.x - log_series_float(s * s)));
    float result = parts.y * 0.693145751953125 + (parts.x + small);
    result = isinf_float(x) ? x : result;
    result = (signbit_float(x) || isnan_float(x)) ? nan_float() : result;
    return (parts.y < -149.0) ? -infinity_float() : result;
}

float log1p_float(float x) {
    float total = opaque_float(1.0 + x);
    float lost = opaque_float(x - opaque_float(total - 1.0));
    float correction = ((total > 0.0) && (total < 1e30)) ? (lost / total) : 0.0;
    return lt_float(abs(x), 1e-8) ? x : (log_float(total) + correction);
}

float asinh_float(float x) {
    float t = abs(x);
    float excess = (t < 1e9) ? (t + t * t / (1.0 + sqrt(1.0 + t * t))) : t;
    float doubling = (t < 1e9) ? 0.0 : 0.6931472;
    return copysign_float(log1p_float(excess) + doubling, x);
}

float acosh_float(float x) {
    float t = opaque_float(x - 1.0);
    float excess = (t < 1e9) ? (t + sqrt_float(t * (t + 2.0))) : t;
    float doubling = (t < 1e9) ? 0.0 : 0.6931472;
    return (x < 1.0) ? nan_float() : (log1p_float(excess) + doubling);
}

float atanh_float(float x) {
    float t = abs(x);
    float result = (t < 1e-4) ? t : (0.5 * log1p_float(div_float(2.0 * t, 1.0 - t)));
    return (t > 1.0) ? nan_float() : copysign_float(result, x);
}

// log(abs(x)) as a sum of two floats, good to about 30 bits, for a finite x other than zero.
vec2 long_log_float(float x) {
    vec2 parts = log_parts_float(x);
    vec2 below = exact_sum_float(2.0, parts.x);
    float s = opaque_float(parts.x / below.x);
    float s_low = (residual_float(s, below.x, parts.x) - s * below.y) / below.x;
    float small = s * log_series_float(s * s) + 2.0 * s_low * (1.0 + s * s) + parts.y * 1.4286068e-6;
    vec2 large = exact_sum_float(parts.y * 0.693145751953125, 2.0 * s);
    return exact_sum_float(large.x, opaque_float(small + large.y));
}

float pow_float(float a, float b) {
    vec2 logarithm = long_log_float(a);
    float power = clamp(b, -1e12, 1e12);
    float high = opaque_float(power * logarithm.x);
    float low = (abs(high) < 104.0) ? (power * logarithm.y - residual_float(power, logarithm.x, high)) : 0.0;
    float result = exp_sum_float(clamp(high, -104.0, 104.0), low);
    bool is_zero = exponent_float(a) < -149.0;
    if (is_zero || isinf_float(a)) {
        result = (is_zero == (b < 0.0)) ? infinity_float() : 0.0;
    } else {
        result = ((a < 0.0) && (floor(power) != power)) ? nan_float() : result;
    }
    bool is_odd = (abs(power) - 2.0 * floor(abs(power) * 0.5)) == 1.0;
    result = is_odd ? copysign_float(result, a) : result;
    result = unordered_float(a, b) ? nan_float() : result;
    return (eq_float(a, 1.0) || eq_float(b, 0.0)) ? 1.0 : result;
}
"""
