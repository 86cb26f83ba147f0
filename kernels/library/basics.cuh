// Names of integers, barriers, and hints that need no code.

typedef signed char int8_t;
typedef unsigned char uint8_t, uchar;
typedef short int16_t;
typedef unsigned short uint16_t, ushort;
typedef int int32_t;
typedef unsigned uint32_t, uint;
typedef long long int64_t, ptrdiff_t, intptr_t, ssize_t;
typedef unsigned long long uint64_t, ulong, size_t, uintptr_t;
typedef uint3 dim3;

const int warpSize = 32;

DEVICE void __syncthreads() { __builtin_barrier(); }
DEVICE void __threadfence() { __builtin_fence(); }
DEVICE void __threadfence_block() { __builtin_fence(); }
DEVICE void __threadfence_system() { __builtin_fence(); }

template <typename T> DEVICE T __ldg(const T* p) { return *p; }
template <typename T> DEVICE T __ldca(const T* p) { return *p; }
template <typename T> DEVICE T __ldcs(const T* p) { return *p; }
template <typename T> DEVICE T __ldcg(const T* p) { return *(const volatile T*)p; }
template <typename T, typename V> DEVICE void __stcs(T* p, V value) { *p = value; }
template <typename T, typename V> DEVICE void __stcg(T* p, V value) { *p = value; }
DEVICE long __builtin_expect(long value, long likely) { return value; }
DEVICE void __builtin_assume(bool holds) {}

DEVICE void* memcpy(void* to, const void* from, size_t count) {
    for (size_t i = 0; i < count; i++) ((char*)to)[i] = ((const char*)from)[i];
    return to;
}
DEVICE void* memset(void* to, int byte, size_t count) {
    for (size_t i = 0; i < count; i++) ((char*)to)[i] = byte;
    return to;
}
