// Valid CUDA C++. Each IS(actual, expected) writes its line and both values, for test_language.py to compare.
#define IS(actual, expected) (out[3 * n] = __LINE__, out[3 * n + 1] = (actual), out[3 * n + 2] = (expected), n++)
#define JOIN(a, b) a##b
#define SECOND(a, b, ...) b

enum Colour { RED, GREEN = 5, BLUE };
enum class Mode : unsigned char { FAST = 200, SLOW };
__host__ __device__ constexpr int twice(int x) { return 2 * x; }
__constant__ float WEIGHTS[2][3] = {{1, 2, 3}, 4, 5};
static const int SIZE = twice(3) + (1 << 1);

extern "C" __global__ void arithmetic(double* out, int one) {
    int n = 0;
    unsigned char byte = 250 * one;
    IS(-7 * one / 2, -3), IS(-7 * one % 2, -1), IS(-one < 1u, 0), IS(-one < 1LL, 1);
    IS(byte + byte, 500), IS(byte += 10, 4), IS(~byte, -5), IS((signed char)(200 * one), -56);
    IS(-8 * one >> 1, -4), IS(0x80000000 >> one, 1073741824), IS(1LL << 40 * one, 1099511627776.0);
    IS(0xffffffff + one, 0), IS(4294967295 + one, 4294967296.0), IS(017 + 0b11 + 'a' + 1'000, 1115);
    IS(one / 2 + one / 2.0f, 0.5), IS((int)(-2.9f * one), -2), IS((bool)(0.5f * one) + true, 2);
    IS(16777216.0f + one, 16777216), IS(16777216.0 + one, 16777217), IS(0x1.8p1f, 3);
    IS(one ? 1 : 2.5, 1), IS(one ? -1 : 2u, 4294967295.0), IS(!one + !!(5 * one), 1), IS(1 + 2 * 3 << 1 | 1, 15);
    IS(sizeof(long long) + sizeof byte + sizeof(float3) + alignof(double2), 37), IS(static_cast<int>(float(7) / 2), 3);
    IS(BLUE + (int)Mode::SLOW, 207), IS(SIZE, 8), IS(WEIGHTS[one][one] + WEIGHTS[one][2], 5);
    int three = 3, JOIN(x, 1) = SECOND(1, 2, 3, 4);
    IS(x1 + three, 5), IS((one)-1, 0), IS((int)-1, -1);
}

__device__ int bump(int& count) { return ++count; }
__device__ int classify(int x) {
    int score = 0;
    switch (x) {
        int kept;
    case 0:
    case 1:
        kept = 10;
        score += kept;
    case 2:
        score += 1;
        break;
    default:
        return -1;
    case BLUE:
        kept = 7;
        score = kept;
    }
    return score;
}

extern "C" __global__ void control(double* out, int one) {
    int n = 0, count = 0, values[5] = {3, 1}, i = 0, total = 0;
    IS(!one && bump(count), 0), IS(one || bump(count), 1), IS(one ? 4 : bump(count), 4), IS(count, 0);
    IS(one && bump(count), 1), IS((bump(count), count), 2), IS(count++, 2), IS(--count, 2);
    values[i++] += 4, values[values[1]] = 9;
    IS(values[0] * 100 + values[1] * 10 + values[4] + i, 791);
    IS(classify(one), 11), IS(classify(2 * one), 1), IS(classify(3), -1), IS(classify(6 * one), 7);
    for (i = 0; bump(count) < 9; i++, bump(total)) {
        if (i % 2) continue;
        switch (i) {
        case 2:
            continue;
        case 4:
            break;
        }
        total += 100;
    }
    IS(total, 206);
    do {
        if (i-- > 3) continue;
        total = i;
    } while (i > one);
    IS(total, 1);
#pragma unroll 2
    for (int i = 0, total = 0; i < 3; i++) total++;
    IS(total, 1);
}

template <typename T> __device__ void swap(T& a, T& b) {
    T held = a;
    a = b, b = held;
}
template <int N, typename T = float> __device__ T power(T x) {
    if constexpr (N == 0)
        return 1;
    else
        return x * power<N - 1>(x);
}
template <typename T, int N> __device__ int length_of(T (&array)[N]) { return N; }
__device__ float* later(float* p, int by = 1) { return p + by; }
__device__ float& first(float* p) { return *p; }
__device__ void aim(float** p, float* at) { *p = at; }
__device__ int which(int) { return 1; }
__device__ int which(float) { return 2; }
__device__ int which(const float*) { return 3; }
struct View {
    float* data;
    int stride;
    __device__ float& operator()(int row, int column) { return data[row * stride + column]; }
};

extern "C" __global__ void pointers(double* out, int one) {
    int n = 0;
    __shared__ float tile[2][4];
    float own[4] = {1, 2, 3, 4}, *unset, *aimed = nullptr, *rows[2];
    for (int i = 0; i < 8; i++) (&tile[0][0])[i] = 10 * i;
    IS(*later(own), 2), IS(*later(tile[1], 2), 60), IS(later(own, 3) - own, 3), IS(own + one > own, 1);
    unset = tile[one];
    aim(&aimed, unset + 1);
    rows[0] = tile[0], rows[1] = tile[1];
    IS(unset[0] + *aimed + rows[one][3], 160), IS(aimed != nullptr, 1);
    swap(own[0], tile[0][1]);
    swap(rows[0], rows[1]);
    first(own + 1) += 5;
    IS(own[0] + own[1] + tile[0][1] + rows[0][0], 58);
    float (*row)[4] = tile + one;
    auto& last = (*row)[3];
    const auto* bytes = reinterpret_cast<const unsigned char*>(&last);
    last = 1.0f;
    IS(bytes[3], 63), IS(*(int*)&last, 0x3f800000);
    View view = {tile[0], 4};
    view(1, 1) = 7;
    IS(tile[1][1], 7), IS(power<3>(2.0 * one), 8), IS(length_of(own), 4);
    IS(which('a') * 100 + which(1.0f) * 10 + which(own), 123);
}

struct Pair {
    char tag;
    double value;
};
typedef struct {
    Pair pairs[2];
    float3 at;
    short small = 3;
} Nest;
struct Vec {
    float x, y;
    __device__ Vec() : x(1), y(x + 1) {}
    __device__ Vec(float x, float y) : x(x), y(y) {}
    __device__ Vec operator+(const Vec& other) const { return Vec(x + other.x, y + other.y); }
    __device__ Vec& operator*=(float by) {
        x *= by, this->y *= by;
        return *this;
    }
    __device__ float dot(Vec other) const { return x * other.x + y * other.y; }
    static constexpr int RANK = 2;
};
template <typename T, int N> struct __align__(16) Pack {
    T at[N];
    __device__ T& operator[](int i) { return at[i]; }
};
__device__ float3 operator*(float by, float3 v) { return make_float3(by * v.x, by * v.y, by * v.z); }
namespace shapes {
__device__ Pair made(int x) { return {'p', x * 0.5}; }
} // namespace shapes

extern "C" __global__ void structs(double* out, int one) {
    int n = 0;
    Nest nest = {{{1, 2.5}, shapes::made(one)}, {1, 2, 3}}, copy = nest, plain;
    copy.pairs[one].value *= 8;
    IS(sizeof(Nest), 48), IS(nest.pairs[1].value + copy.pairs[1].value + copy.small + plain.small, 10.5);
    IS((2 * nest.at).z, 6), IS((char*)&nest.at.y - (char*)&nest, 36);
    Vec a, b(3, 4), many[2];
    (a *= 2) *= 2;
    IS((a + b).dot({1, 10}), 127), IS(many[one].y + Vec::RANK, 4);
    Pack<short, 3> pack{};
    pack[one] = 5;
    IS(sizeof(pack) + pack[0] + pack[1], 21);
    union {
        float real;
        unsigned bits;
    } pun = {2.0f * one};
    int4 four = make_int4(1, 2, 3, 4);
    swap(four.x, four.w);
    IS(pun.bits, 0x40000000), IS(four.x * 10 + four.w, 41), IS((one ? a : b).y, 8);
    IS(sizeof(uchar3) + sizeof(short4) + alignof(float2) + alignof(int3) + sizeof(longlong2), 39);
}

extern "C" __global__ void intrinsics(double* out, int one) {
    int n = 0;
    IS(__ffs(40 * one), 4), IS(__ffs(one - 1), 0), IS(__ffsll(1LL << 40 * one), 41), IS(__clzll(one), 63);
    IS(__brev(6 * one), 0x60000000), IS(__popcll(-one), 64), IS(__mulhi(-one, 1 << 30), -1);
    IS(__umul64hi(1ULL << 63, 6 * one), 3), IS(__mul24(0x1ffffff * one, 3), -3), IS(__sad(2, 9 * one, 1), 8);
    IS(__byte_perm(0x03020100, 0x07060504, 0x1357 * one), 0x01030507), IS(__funnelshift_l(1u << 31, one, 1), 3);
    IS(__float2int_rn(2.5f * one), 2), IS(__float2int_rd(-0.5f * one), -1), IS(__float2int_rz(1e20f * one), 2147483647);
    IS(__float2uint_rn(-3.0f * one), 0), IS(__saturatef(1.5f * one), 1), IS(__double2hiint(1.0 * one), 0x3ff00000);
    IS(min(-one, 1u), 1), IS(max(1.5f, 2.0 * one), 2), IS(abs(-3 * one) + abs(-0.5f * one), 3.5);
    IS(lround(2.5 * one) + lrintf(2.5f * one), 5), IS(ilogbf(1e-40f * one), -133), IS(fmodf(-7.0f * one, 3), -1);
    int power;
    float whole;
    IS(frexp(48.0 * one, &power), 0.75), IS(power, 6), IS(modff(-2.25f * one, &whole), -0.25), IS(whole, -2);
    IS(isnan(0.0f / (one - 1)) + 2 * isinf(1.0 / (one - 1)) + 4 * (signbit(-0.0f * one) != 0), 7);
    IS(__fadd_rn(__fmul_rn(4097.0f * one, 4097.0f), -16785408.0f), 0);
}

__device__ int find(int wanted) {
    int steps = 0, found;
    for (int i = 0; i < 4; i++)
        for (int j = 0; j < 4; j++) {
            if (i * j == wanted) {
                found = 10 * i + j;
                goto done;
            }
            if (j > i) goto next;
            steps++;
        next:;
        }
    return -steps;
done:
    return 100 * steps + found;
}
struct Tagged {
    int tag;
    union {
        int whole;
        float real;
    };
};
__constant__ char DIGITS[] = "0123456789abcdef";

extern "C" __global__ void old_c(double* out, int one) {
    int n = 0, total = 0, tries;
    IS(find(6 * one), 623), IS(find(5 * one), -10), IS(find(one - 1), 0), IS(find(9 * one), 933);
    for (int i = 0; i < 9; i++) {
        tries = 0;
    again:
        if (i == one) continue;
        if (i == 4) break;
        total += i + 10;
        if (++tries < 2) goto again;
        total += 100;
    }
    IS(total, 370);
    Tagged tagged = {1, {0x3f800000 * one}};
    char names[2][4] = {"ab", "cde"};
    IS(tagged.real, 1), IS(DIGITS[10 * one] + sizeof DIGITS, 114), IS(one[names][2] + names[0][2], 'e');
    size_t address = (size_t)out + 8 * one;
    IS(((double*)address)[1], 623);
}
