// Counter-based random numbers: Philox4x32-10, from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3".

DEVICE uint4 philox(uint4 counter, uint2 key) {
#pragma unroll
    for (int round = 0; round < 10; round++) {
        ulong first = 0xD2511F53ULL * counter.x, second = 0xCD9E8D57ULL * counter.z;
        counter = make_uint4(second >> 32 ^ counter.y ^ key.x, second, first >> 32 ^ counter.w ^ key.y, first);
        key.x += 0x9E3779B9u, key.y += 0xBB67AE85u;
    }
    return counter;
}

DEVICE uint4 random_bits(uint64_t seed, uint64_t index, uint64_t draw = 0) {
    return philox(make_uint4(index, index >> 32, draw, draw >> 32), make_uint2(seed, seed >> 32));
}

// In [0, 1).
DEVICE float random_uniform(uint64_t seed, uint64_t index, uint64_t draw = 0) {
    return (random_bits(seed, index, draw).x >> 8) * 0x1p-24f;
}

// By Box and Muller's transform.
DEVICE float random_normal(uint64_t seed, uint64_t index, uint64_t draw = 0) {
    uint4 bits = random_bits(seed, index, draw);
    return sqrtf(-2 * logf((bits.x + 0.5f) * 0x1p-32f)) * cospif((bits.y >> 8) * 0x1p-23f);
}
