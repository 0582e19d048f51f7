"""32-bit integers, where a shader leaves undefined what NumPy defines: negative and zero divisors, and long shifts."""

SOURCE = """
uint magnitude_int(int a) {
    return (a < 0) ? (0u - uint(a)) : uint(a);
}

int abs_int(int a) {
    return int(magnitude_int(a));
}

uint div_uint(uint a, uint b) {
    return (b == 0u) ? 0u : (a / max(b, 1u));
}

uint rem_uint(uint a, uint b) {
    return a % max(b, 1u);
}

uint mod_uint(uint a, uint b) {
    return rem_uint(a, b);
}

int div_int(int a, int b) {
    uint quotient = div_uint(magnitude_int(a), magnitude_int(b));
    return ((a ^ b) < 0) ? int(0u - quotient) : int(quotient);
}

int rem_int(int a, int b) {
    int rest = int(rem_uint(magnitude_int(a), magnitude_int(b)));
    return (a < 0) ? -rest : rest;
}

int mod_int(int a, int b) {
    int rest = rem_int(a, b);
    return ((rest != 0) && ((a ^ b) < 0)) ? (rest + b) : rest;
}

// For a positive b.
int floordiv_int(int a, int b) {
    return (a < 0) ? ~int(uint(~a) / uint(b)) : int(uint(a) / uint(b));
}

uint pow_uint(uint a, uint b) {
    uint result = 1u;
    uint square = a;
    uint power = b;
    for (int i = 0; i < 32; i++) {
        result = ((power & 1u) == 1u) ? (result * square) : result;
        square = square * square;
        power = power >> 1u;
        if (power == 0u) {
            break;
        }
    }
    return result;
}

// A negative power rounds to zero, but for the bases 1 and -1.
int pow_int(int a, int b) {
    int power = (b < 0) ? (b & 1) : b;
    return ((b < 0) && (magnitude_int(a) != 1u)) ? 0 : int(pow_uint(uint(a), uint(power)));
}

uint shl_uint(uint a, uint b) {
    return (b < 32u) ? (a << (b & 31u)) : 0u;
}

uint shr_uint(uint a, uint b) {
    return (b < 32u) ? (a >> (b & 31u)) : 0u;
}

int shl_int(int a, int b) {
    return int(shl_uint(uint(a), uint(b)));
}

int shr_int(int a, int b) {
    return a >> min(uint(b), 31u);
}

// ONNX leaves a float that does not fit undefined. It becomes the least integer, as on x86.
int int_from_float(float x) {
    return lt_float(abs(x), 2147483648.0) ? int(x) : (-2147483647 - 1);
}

// Some drivers round twice above 2^31. Halved, with its last bit kept as a trace, it is rounded once.
float float_from_uint(uint x) {
    return (x < 0x80000000u) ? float(int(x)) : (2.0 * float(int((x >> 1u) | (x & 1u))));
}

uint uint_from_float(float x) {
    return uint64_from_float(x).x;
}
"""
