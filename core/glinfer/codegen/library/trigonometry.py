"""Circular functions and their inverses. The polynomials are minimax fits on the reduced ranges."""

_TWO_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163A  # the first 220 bits after the point

_DIGITS = "\n".join(
    f"    digit = (place == {place}.0) ? {_TWO_OVER_PI >> (220 - 11 * place) & 2047}.0 : digit;"
    for place in range(1, 20)
)

SOURCE = f"""
// A digit of 2 / pi in base 2048. Place 1 is the first after the point.
float two_over_pi_float(float place) {{
    float digit = 0.0;
{_DIGITS}
    return digit;
}}
"""

SOURCE += """
// Long multiplication of t by 2 / pi in base 2048, from the least column that matters up to the units.
// Digits of either sign keep the fraction accurate when it is tiny.
vec2 far_quarter_turns_float(float t) {
    float exponent = exponent_float(t);
    float place = floor((exponent - 22.5) / 11.0);
    float whole = mantissa_float(t) * pow2_float(exponent - 11.0 * place);
    vec4 leading = floor(whole * vec4(1.0, 4.8828125e-4, 2.384185791015625e-7, 1.1641532182693481e-10));
    vec4 digits = leading - 2048.0 * vec4(leading.y, leading.z, leading.w, 0.0);
    vec4 window = vec4(0.0, 0.0, 0.0, 0.0);
    float column = 0.0;
    float fraction = 0.0;
    for (int i = 0; i < 11; i++) {
        float carry = floor(column / 2048.0 + 0.5);
        fraction = (opaque_float(column - carry * 2048.0) + fraction) / 2048.0;
        window = vec4(two_over_pi_float(place + float(10 - i)), window.x, window.y, window.z);
        vec4 terms = digits * window;
        column = opaque_float(carry + terms.x + terms.y + terms.z + terms.w);
    }
    return vec2(fraction * 1.5707964, column);
}

// The (r, n) for which abs(x) is r plus n quarter turns and some whole turns, with r at most an eighth of a turn.
vec2 quarter_turns_float(float x) {
    float t = abs(x);
    if ((t > 6000.0) && isfinite_float(t)) {
        return far_quarter_turns_float(t);
    }
    // The first three parts of pi / 2 have 12 bits each, so that their products with n are exact.
    float n = floor(t * 0.63661975 + 0.5);
    float r = opaque_float(t - n * 1.57080078125);
    r = opaque_float(r + n * 4.453584551811218e-6);
    r = opaque_float(r + n * 8.706138032721356e-10);
    return vec2(opaque_float(r - n * 6.223372e-14), n);
}

// The sine of r plus n quarter turns.
float turned_sin_float(float r, float n) {
    float quadrant = n - 4.0 * floor(n * 0.25);
    float z = r * r;
    float sine = r + r * z * (-0.16666654 + z * (0.008332129 - z * 0.00019510447));
    float cosine = 1.0 + z * (-0.5 + z * (0.04166662 + z * (-0.0013886673 + z * 2.4381754e-5)));
    float result = ((quadrant == 1.0) || (quadrant == 3.0)) ? cosine : sine;
    return (quadrant < 2.0) ? result : -result;
}

// Turns an odd function of abs(x) into one of x, which is NaN unless x is finite.
float odd_float(float result, float x) {
    float turned = (signbit_float(x) == signbit_float(result)) ? abs(result) : copysign_float(result, -1.0);
    return isfinite_float(x) ? turned : nan_float();
}

float sin_float(float x) {
    vec2 angle = quarter_turns_float(x);
    return odd_float(turned_sin_float(angle.x, angle.y), x);
}

float cos_float(float x) {
    vec2 angle = quarter_turns_float(x);
    return isfinite_float(x) ? turned_sin_float(angle.x, angle.y + 1.0) : nan_float();
}

float tan_float(float x) {
    vec2 angle = quarter_turns_float(x);
    return odd_float(turned_sin_float(angle.x, angle.y) / turned_sin_float(angle.x, angle.y + 1.0), x);
}

// The arcsine of t up to a half. Above that, half of the arccosine.
float folded_asin_float(float t) {
    float z = (t > 0.5) ? (0.5 - 0.5 * t) : (t * t);
    float r = (t > 0.5) ? sqrt_float(z) : t;
    return r + r * z * (0.16666754 + z * (0.074952416 + z * (0.045477096 + z * (0.024147611 + z * 0.042218547))));
}

float asin_float(float x) {
    float angle = folded_asin_float(abs(x));
    float result = (abs(x) > 0.5) ? (1.5707964 - 2.0 * angle) : angle;
    return copysign_float(result, x);
}

float acos_float(float x) {
    float angle = folded_asin_float(abs(x));
    float outer = (x < 0.0) ? (3.1415927 - 2.0 * angle) : (2.0 * angle);
    return (abs(x) > 0.5) ? outer : (1.5707964 - copysign_float(angle, x));
}

// Measured from the nearest of 0, pi / 4 and pi / 2.
float atan_float(float x) {
    float t = min(abs(x), 1e30);
    vec3 ratio = (t < 0.41421357) ? vec3(t, 1.0, 0.0) : vec3(t - 1.0, t + 1.0, 0.7853982);
    ratio = (t > 2.4142137) ? vec3(-1.0, t, 1.5707964) : ratio;
    float r = ratio.x / ratio.y;
    float z = r * r;
    float series = -0.33333316 + z * (0.19998488 + z * (-0.1424383 + z * (0.10595862 - z * 0.060830824)));
    return isnan_float(x) ? x : copysign_float(ratio.z + (r + r * z * series), x);
}
"""
