// Floats of any width, as float. CUDA's compiler reads this file too.

DEVICE float bf16_to_float(ushort bits) { return __uint_as_float((uint)bits << 16); }
DEVICE ushort float_to_bf16(float value) {
    uint bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE float load(const float* p, int64_t i) { return p[i]; }
DEVICE float load(const half* p, int64_t i) { return half_to_float(((const ushort*)p)[i]); }
DEVICE float load(const bf16* p, int64_t i) { return bf16_to_float(p[i].bits); }
DEVICE void store(float* p, int64_t i, float v) { p[i] = v; }
DEVICE void store(half* p, int64_t i, float v) { ((ushort*)p)[i] = float_to_half(v); }
DEVICE void store(bf16* p, int64_t i, float v) { p[i].bits = float_to_bf16(v); }

#define GPUCORE_ONE_BY_ONE(type)                                                                                       \
    DEVICE float4 load4(const type* p, int64_t i) {                                                                    \
        return make_float4(load(p, i), load(p, i + 1), load(p, i + 2), load(p, i + 3));                                \
    }                                                                                                                  \
    DEVICE void store4(type* p, int64_t i, float4 v) {                                                                 \
        store(p, i, v.x), store(p, i + 1, v.y), store(p, i + 2, v.z), store(p, i + 3, v.w);                            \
    }

GPUCORE_ONE_BY_ONE(bf16)
#if defined(HAS_OPENCL_C)
GPUCORE_ONE_BY_ONE(half)
DEVICE float4 load4(const float* p, int64_t i) {
    float4 v;
    asm("%0 = vload4(0, %1)" : "=C"(v) : "C"(p + i));
    return v;
}
DEVICE void store4(float* p, int64_t i, float4 v) { asm("vstore4(%0, 0, %1)" ::"C"(v), "C"(p + i)); }
#elif !defined(HAS_PTX)
GPUCORE_ONE_BY_ONE(float)
GPUCORE_ONE_BY_ONE(half)
#else
DEVICE float4 load4(const float* p, int64_t i) {
    p += i;
    return (size_t)p & 15 ? make_float4(p[0], p[1], p[2], p[3]) : *(const float4*)p;
}
DEVICE float4 load4(const half* p, int64_t i) {
    p += i;
    ushort4 v = (size_t)p & 7 ? make_ushort4(p[0].bits, p[1].bits, p[2].bits, p[3].bits) : *(const ushort4*)p;
    return make_float4(half_to_float(v.x), half_to_float(v.y), half_to_float(v.z), half_to_float(v.w));
}
DEVICE void store4(float* p, int64_t i, float4 v) {
    p += i;
    if ((size_t)p & 15)
        p[0] = v.x, p[1] = v.y, p[2] = v.z, p[3] = v.w;
    else
        *(float4*)p = v;
}
DEVICE void store4(half* p, int64_t i, float4 v) {
    p += i;
    ushort4 h = make_ushort4(float_to_half(v.x), float_to_half(v.y), float_to_half(v.z), float_to_half(v.w));
    if ((size_t)p & 7)
        p[0].bits = h.x, p[1].bits = h.y, p[2].bits = h.z, p[3].bits = h.w;
    else
        *(ushort4*)p = h;
}
#endif
