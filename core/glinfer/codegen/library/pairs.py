"""64-bit integers as pairs of words, the low one first. Where the sign makes no difference, int64's serves uint64."""

SOURCE = """
uvec2 wide_from_int(int x) {
    return uvec2(uint(x), uint(x >> 31u));
}

uvec2 wide_from_uint(uint x) {
    return uvec2(x, 0u);
}

uvec2 wide_from_bool(bool x) {
    return uvec2(uint(x), 0u);
}

bool bool_from_int64(uvec2 x) {
    return (x.x | x.y) != 0u;
}

// A float that does not fit becomes the least int64, as on x86.
uvec2 uint64_from_float(float x) {
    float high = floor(abs(x) / 4294967296.0);
    uvec2 magnitude = uvec2(uint(abs(x) - high * 4294967296.0), uint(high));
    bool fits = lt_float(x, 1.8446744073709552e19) && (x > -9.223372036854776e18);
    return fits ? negate_if_int64(magnitude, x < 0.0) : uvec2(0u, 0x80000000u);
}

uvec2 int64_from_float(float x) {
    return lt_float(x, 9.223372036854776e18) ? uint64_from_float(x) : uvec2(0u, 0x80000000u);
}

// Rounds once: the bits that do not fit in a word leave their trace in its last bit.
float float_from_uint64(uvec2 x) {
    float dropped = clamp(exponent_float(float(x.y)) + 1.0, 0.0, 32.0);
    uint count = uint(dropped);
    uint kept = shr_uint64(x, uvec2(count, 0u)).x;
    return float_from_uint(kept | min(shl_uint(x.x, 32u - count), 1u)) * pow2_float(dropped);
}

float float_from_int64(uvec2 x) {
    float magnitude = float_from_uint64(abs_int64(x));
    return is_negative_int64(x) ? -magnitude : magnitude;
}

bool is_negative_int64(uvec2 a) {
    return a.y >= 0x80000000u;
}

bool eq_int64(uvec2 a, uvec2 b) {
    return (a.x == b.x) && (a.y == b.y);
}

bool lt_uint64(uvec2 a, uvec2 b) {
    return (a.y == b.y) ? (a.x < b.x) : (a.y < b.y);
}

bool lt_int64(uvec2 a, uvec2 b) {
    return (a.y == b.y) ? (a.x < b.x) : (int(a.y) < int(b.y));
}

bool le_uint64(uvec2 a, uvec2 b) {
    return !lt_uint64(b, a);
}

bool le_int64(uvec2 a, uvec2 b) {
    return !lt_int64(b, a);
}

uvec2 min_uint64(uvec2 a, uvec2 b) {
    return lt_uint64(a, b) ? a : b;
}

uvec2 min_int64(uvec2 a, uvec2 b) {
    return lt_int64(a, b) ? a : b;
}

uvec2 max_uint64(uvec2 a, uvec2 b) {
    return lt_uint64(a, b) ? b : a;
}

uvec2 max_int64(uvec2 a, uvec2 b) {
    return lt_int64(a, b) ? b : a;
}

uvec2 not_int64(uvec2 a) {
    return ~a;
}

uvec2 and_int64(uvec2 a, uvec2 b) {
    return a & b;
}

uvec2 or_int64(uvec2 a, uvec2 b) {
    return a | b;
}

uvec2 xor_int64(uvec2 a, uvec2 b) {
    return a ^ b;
}

// The words' own shifts give 0 for a count that is negative or too long, so of the two carries one is 0 or both agree.
uvec2 shl_int64(uvec2 a, uvec2 b) {
    uint count = (b.y == 0u) ? min(b.x, 64u) : 64u;
    uint carried = shr_uint(a.x, 32u - count) | shl_uint(a.x, count - 32u);
    return uvec2(shl_uint(a.x, count), shl_uint(a.y, count) | carried);
}

uvec2 shr_uint64(uvec2 a, uvec2 b) {
    uint count = (b.y == 0u) ? min(b.x, 64u) : 64u;
    uint carried = shl_uint(a.y, 32u - count) | shr_uint(a.y, count - 32u);
    return uvec2(shr_uint(a.x, count) | carried, shr_uint(a.y, count));
}

uvec2 shr_int64(uvec2 a, uvec2 b) {
    uint fill = uint(int(a.y) >> 31u);
    return shr_uint64(a ^ uvec2(fill, fill), b) ^ uvec2(fill, fill);
}

uvec2 add_int64(uvec2 a, uvec2 b) {
    uint low = a.x + b.x;
    return uvec2(low, a.y + b.y + uint(low < a.x));
}

uvec2 sub_int64(uvec2 a, uvec2 b) {
    return uvec2(a.x - b.x, a.y - b.y - uint(a.x < b.x));
}

uvec2 neg_int64(uvec2 a) {
    return sub_int64(uvec2(0u, 0u), a);
}

uvec2 negate_if_int64(uvec2 a, bool condition) {
    return condition ? neg_int64(a) : a;
}

uvec2 abs_int64(uvec2 a) {
    return negate_if_int64(a, is_negative_int64(a));
}

// The upper word of a product, from halves.
uint mul_high_uint(uint a, uint b) {
    uint lowest = (a & 0xffffu) * (b & 0xffffu);
    uint first = (a >> 16u) * (b & 0xffffu) + (lowest >> 16u);
    uint second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
    return (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u);
}

uvec2 mul_int64(uvec2 a, uvec2 b) {
    return uvec2(a.x * b.x, mul_high_uint(a.x, b.x) + a.x * b.y + a.y * b.x);
}

// The quotient and the remainder. Long division shifts the dividend out as it shifts the quotient in.
uvec4 divmod_uint64(uvec2 a, uvec2 b) {
    if (((a.y | b.y) == 0u) || !bool_from_int64(b)) {
        return uvec4(div_uint(a.x, b.x), 0u, rem_uint(a.x, b.x), 0u);
    }
    uvec2 bits = a;
    uvec2 rest = uvec2(0u, 0u);
    for (int i = 0; i < 64; i++) {
        rest = uvec2((rest.x << 1u) | (bits.y >> 31u), (rest.y << 1u) | (rest.x >> 31u));
        bool fits = le_uint64(b, rest);
        bits = uvec2((bits.x << 1u) | uint(fits), (bits.y << 1u) | (bits.x >> 31u));
        rest = fits ? sub_int64(rest, b) : rest;
    }
    return uvec4(bits, rest);
}

uvec2 div_uint64(uvec2 a, uvec2 b) {
    return divmod_uint64(a, b).xy;
}

uvec2 rem_uint64(uvec2 a, uvec2 b) {
    return divmod_uint64(a, b).zw;
}

uvec2 mod_uint64(uvec2 a, uvec2 b) {
    return rem_uint64(a, b);
}

uvec2 div_int64(uvec2 a, uvec2 b) {
    return negate_if_int64(div_uint64(abs_int64(a), abs_int64(b)), is_negative_int64(a ^ b));
}

uvec2 rem_int64(uvec2 a, uvec2 b) {
    return negate_if_int64(rem_uint64(abs_int64(a), abs_int64(b)), is_negative_int64(a));
}

uvec2 mod_int64(uvec2 a, uvec2 b) {
    uvec2 rest = rem_int64(a, b);
    return (bool_from_int64(rest) && is_negative_int64(a ^ b)) ? add_int64(rest, b) : rest;
}

uvec2 pow_uint64(uvec2 a, uvec2 b) {
    uvec2 result = uvec2(1u, 0u);
    uvec2 square = a;
    uvec2 power = b;
    for (int i = 0; i < 64; i++) {
        result = ((power.x & 1u) == 1u) ? mul_int64(result, square) : result;
        square = mul_int64(square, square);
        power = shr_uint64(power, uvec2(1u, 0u));
        if (!bool_from_int64(power)) {
            break;
        }
    }
    return result;
}

// A negative power rounds to zero, but for the bases 1 and -1.
uvec2 pow_int64(uvec2 a, uvec2 b) {
    uvec2 power = is_negative_int64(b) ? uvec2(b.x & 1u, 0u) : b;
    bool vanishes = is_negative_int64(b) && !eq_int64(abs_int64(a), uvec2(1u, 0u));
    return vanishes ? uvec2(0u, 0u) : pow_uint64(a, power);
}
"""
