"""The few functions that look at a float's bits. All other functions of floats are built on them."""

SOURCE = """
// x itself, but the compiler cannot regroup or contract arithmetic across it.
float opaque_float(float x) {
    return uintBitsToFloat(floatBitsToUint(x) | opaque_zero());
}

float infinity_float() {
    return uintBitsToFloat(0x7f800000u | opaque_zero());
}

float nan_float() {
    return uintBitsToFloat(0x7fc00000u | opaque_zero());
}

// So many times the least positive float.
float subnormal_float(float units) {
    return copysign_float(uintBitsToFloat(uint(abs(units)) | opaque_zero()), units);
}

bool isnan_float(float x) {
    return (floatBitsToUint(x) & 0x7fffffffu) > 0x7f800000u;
}

bool isinf_float(float x) {
    return (floatBitsToUint(x) & 0x7fffffffu) == 0x7f800000u;
}

bool signbit_float(float x) {
    return floatBitsToInt(x) < 0;
}

// With constant masks, the LLVM in Mesa's software drivers miscompiles a choice between this and another float.
float copysign_float(float x, float y) {
    uint sign_mask = 0x80000000u ^ opaque_zero();
    return uintBitsToFloat((floatBitsToUint(x) & ~sign_mask) | (floatBitsToUint(y) & sign_mask));
}

// For a whole n from -126 to 127.
float pow2_float(float n) {
    return uintBitsToFloat(uint(n + 127.0) << 23u);
}

// The greatest power of two that is not above abs(x). Below the normal floats it is at most the least of them.
float binade_float(float x) {
    return uintBitsToFloat(floatBitsToUint(x) & 0x7f800000u);
}

// floor(log2(abs(x))) for a finite x, and below -149 for zero.
float exponent_float(float x) {
    uint bits = floatBitsToUint(x) & 0x7fffffffu;
    return (bits < 0x800000u) ? (float(floatBitsToUint(float(bits)) >> 23u) - 276.0) : (float(bits >> 23u) - 127.0);
}

// abs(x) over two to its exponent, in [1, 2), for a finite x other than zero.
float mantissa_float(float x) {
    uint bits = floatBitsToUint(x) & 0x7fffffffu;
    uint normal = (bits < 0x800000u) ? floatBitsToUint(float(bits)) : bits;
    return uintBitsToFloat((normal & 0x7fffffu) | 0x3f800000u);
}

// Divides the mantissas, and corrects the quotient by its remainder, which wrapping integers give exactly.
// A fused multiply-add would be shorter, but a shader's is not promised to be fused.
float div_float(float a, float b) {
    uint a_bits = floatBitsToUint(a);
    uint b_bits = floatBitsToUint(b);
    uint dividend = (a_bits & 0x7fffffu) | 0x800000u;
    uint divisor = (b_bits & 0x7fffffu) | 0x800000u;
    float inverse = 1.0 / float(divisor);
    uint guess = uint(float(dividend) * inverse * 16777216.0);
    int rest = int((dividend << 24u) - (guess * divisor));
    // Left in view, NVIDIA's compiler would apply this small factor last, after an overflow.
    float quotient = opaque_float((float(guess) + float(rest) * inverse) * 2.9802322387695312e-8);
    // Powers of two near a and 2 / b, which also bring in the zeros and infinities. The larger is applied first.
    uint a_power = a_bits & 0x7f800000u;
    uint b_power = 0x7f800000u - (b_bits & 0x7f800000u);
    float scaled = opaque_float(quotient * uintBitsToFloat(max(a_power, b_power)));
    float result = scaled * uintBitsToFloat(min(a_power, b_power) | ((a_bits ^ b_bits) & 0x80000000u));
    return (isnan_float(a) || isnan_float(b)) ? nan_float() : result;
}
"""
