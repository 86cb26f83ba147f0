// Enough of CUDA for a C++ compiler to run a random program, with no help from gpucore. Each thread is a coroutine.

#include <cmath>
#include <cstring>
#include <ucontext.h>

using std::ceil, std::fabs, std::floor, std::fma, std::fmax, std::fmin, std::fmod, std::rint, std::round, std::sqrt;
using std::trunc;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

#define __device__
#define __global__
#define __constant__
#define __forceinline__ inline
#define __shared__ static

#define VECTORS(name, T)                                                                                               \
    struct name##2 { T x, y; };                                                                                        \
    struct name##3 { T x, y, z; };                                                                                     \
    struct name##4 { T x, y, z, w; };                                                                                  \
    name##2 make_##name##2(T x, T y) { return {x, y}; }                                                                \
    name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                                                        \
    name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

VECTORS(char, signed char);
VECTORS(uchar, unsigned char);
VECTORS(short, short);
VECTORS(int, int);
VECTORS(uint, u32);
VECTORS(longlong, i64);
VECTORS(float, float);
VECTORS(double, double);

template <typename T> T min(T a, T b) { return a < b ? a : b; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }
u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
i64 __double_as_longlong(double x) { return __builtin_bit_cast(i64, x); }
int __popc(u32 x) { return __builtin_popcount(x); }
int __popcll(u64 x) { return __builtin_popcountll(x); }
int __clz(int x) { return x ? __builtin_clz(x) : 32; }
int __clzll(i64 x) { return x ? __builtin_clzll(x) : 64; }
int __ffs(int x) { return __builtin_ffs(x); }
int __ffsll(i64 x) { return __builtin_ffsll(x); }
int __mulhi(int a, int b) { return (i64)a * b >> 32; }
u32 __umulhi(u32 a, u32 b) { return (u64)a * b >> 32; }
i64 __mul64hi(i64 a, i64 b) { return (__int128)a * b >> 64; }
u64 __umul64hi(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }
u32 __umul24(u32 a, u32 b) { return (a % 0x1000000) * (b % 0x1000000); }
u32 __funnelshift_l(u32 low, u32 high, u32 by) { return by % 32 ? high << by % 32 | low >> (32 - by % 32) : high; }
u32 __funnelshift_r(u32 low, u32 high, u32 by) { return by % 32 ? low >> by % 32 | high << (32 - by % 32) : low; }
u32 __brev(u32 x) {
    u32 reversed = 0;
    for (int bit = 0; bit < 32; bit++) reversed |= (x >> bit & 1) << (31 - bit);
    return reversed;
}

// These pass rounded floats, where gpucore's pass bits, since programs only chain them.
float rounded(float x, int digits, int least_exponent) {
    int exponent = max(std::ilogb(x), least_exponent) - digits + 1;
    return std::ldexp(rint(std::ldexp(x, -exponent)), exponent);
}
float float_to_half(float x) { return rounded(x, 11, -14); }
float float_to_bf16(float x) { return rounded(x, 8, -126); }
float half_to_float(float x) { return x; }
float bf16_to_float(float x) { return x; }

uint4 random_bits(u64 seed, u64 index, u64 draw = 0) { // Philox4x32-10
    uint4 c = make_uint4(index, index >> 32, draw, draw >> 32);
    for (u32 i = 0; i < 10; i++) {
        u32 low = seed + i * 0x9E3779B9, high = (seed >> 32) + i * 0xBB67AE85;
        c = {__umulhi(0xCD9E8D57, c.z) ^ c.y ^ low, 0xCD9E8D57 * c.z, __umulhi(0xD2511F53, c.x) ^ c.w ^ high,
             0xD2511F53 * c.x};
    }
    return c;
}
float random_uniform(u64 seed, u64 index) { return (random_bits(seed, index).x >> 8) / 16777216.0f; }

#define ATOMIC(name, updated)                                                                                          \
    template <typename T> T atomic##name(T* p, T x) {                                                                  \
        T old = *p;                                                                                                    \
        *p = updated;                                                                                                  \
        return old;                                                                                                    \
    }

ATOMIC(Add, T(0.5) ? old + x : T((u64)old + (u64)x)); // integers wrap
ATOMIC(Sub, (u64)old - (u64)x);
ATOMIC(Min, min(old, x));
ATOMIC(Max, max(old, x));
ATOMIC(And, old bitand x);
ATOMIC(Or, old | x);
ATOMIC(Xor, old ^ x);
ATOMIC(Exch, x);
ATOMIC(Inc, old >= x ? 0 : old + 1);
ATOMIC(Dec, old == 0 || old > x ? x : old - 1);
template <typename T> T atomicCAS(T* p, T expected, T x) { return atomicExch(p, *p == expected ? x : *p); }

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace host {

const int MOST = 256, STACK = 1 << 18;

struct Thread {
    ucontext_t context;
    bool done, waiting;
    u32 mask; // the lanes that it waits for; 0 for the whole block
    u64 offered, seen[MOST];
    char stack[STACK];
} threads[MOST];
ucontext_t scheduler;
int current, count;

// Waits for the threads of `mask`, and gives what each of them offered, by its number in the block.
const u64* meet(u32 mask, u64 offered) {
    Thread& self = threads[current];
    self.mask = mask, self.offered = offered, self.waiting = true;
    bool all = true;
    auto takes_part = [&](int i) { return !mask || (i / 32 == current / 32 && mask >> i % 32 & 1); };
    for (int i = 0; i < count; i++) all &= !takes_part(i) || (threads[i].waiting && threads[i].mask == mask);
    for (int i = 0; all && i < count; i++) {
        if (!takes_part(i)) continue;
        threads[i].waiting = false;
        for (int j = 0; j < count; j++) threads[i].seen[j] = takes_part(j) ? threads[j].offered : 0;
    }
    swapcontext(&self.context, &scheduler);
    return self.seen;
}

template <typename T> T shuffle(u32 mask, T value, int lane) {
    u64 bits = 0;
    memcpy(&bits, &value, sizeof value);
    memcpy(&value, meet(mask, bits) + current / 32 * 32 + lane, sizeof value);
    return value;
}

uint3 position(u32 i, uint3 size) { return {i % size.x, i / size.x % size.y, i / size.x / size.y}; }

// Gives false if threads wait for others that will never come.
bool launch(void (*kernel)(), uint3 grid, uint3 block) {
    static void (*body)() = kernel;
    gridDim = grid, blockDim = block, count = block.x * block.y * block.z;
    for (u32 b = 0; b < grid.x * grid.y * grid.z; b++) {
        blockIdx = position(b, grid);
        for (int i = 0; i < count; i++) {
            Thread& thread = threads[i];
            getcontext(&thread.context);
            thread.context.uc_stack = {.ss_sp = thread.stack, .ss_size = STACK};
            thread.context.uc_link = &scheduler, thread.done = false;
            makecontext(&thread.context, [] { body(), threads[current].done = true; }, 0);
        }
        for (bool moved = true; moved;) {
            moved = false;
            for (current = 0; current < count; current++) {
                if (threads[current].done || threads[current].waiting) continue;
                threadIdx = position(current, block), moved = true;
                swapcontext(&scheduler, &threads[current].context);
            }
        }
        for (int i = 0; i < count; i++)
            if (!threads[i].done) return false;
    }
    return true;
}

} // namespace host

int __syncthreads_count(int vote) {
    const u64* votes = host::meet(0, vote != 0);
    int total = 0;
    for (int i = 0; i < host::count; i++) total += votes[i];
    return total;
}
void __syncthreads() { host::meet(0, 0); }
int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
int __syncthreads_and(int vote) { return __syncthreads_count(vote) == host::count; }

u32 __ballot_sync(u32 mask, int vote) {
    const u64* votes = host::meet(mask, vote != 0) + host::current / 32 * 32;
    u32 bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= (votes[lane] & mask >> lane & 1) << lane;
    return bits;
}
int __any_sync(u32 mask, int vote) { return __ballot_sync(mask, vote) != 0; }
int __all_sync(u32 mask, int vote) { return __ballot_sync(mask, vote) == mask; }

#define SHUFFLE(name, source)                                                                                          \
    template <typename T> T name(u32 mask, T value, int by, int width = 32) {                                          \
        int lane = host::current % 32, first = lane / width * width;                                                   \
        return host::shuffle(mask, value, source);                                                                     \
    }

SHUFFLE(__shfl_sync, first + by % width);
SHUFFLE(__shfl_up_sync, lane - by >= first ? lane - by : lane);
SHUFFLE(__shfl_down_sync, lane + by < first + width ? lane + by : lane);
SHUFFLE(__shfl_xor_sync, (lane ^ by) < first + width ? lane ^ by : lane);
