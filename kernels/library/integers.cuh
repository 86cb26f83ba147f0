// CUDA's rarer integer intrinsics.

DEVICE int __mul24(int x, int y) { return (uint)((int)((uint)x << 8) >> 8) * ((int)((uint)y << 8) >> 8); }
DEVICE uint __umul24(uint x, uint y) { return (x & 0xffffff) * (y & 0xffffff); }
DEVICE uint __sad(int x, int y, uint sum) { return (uint)max(x, y) - min(x, y) + sum; }
DEVICE uint __usad(uint x, uint y, uint sum) { return max(x, y) - min(x, y) + sum; }
DEVICE int __hadd(int x, int y) { return ((long)x + y) >> 1; }
DEVICE int __rhadd(int x, int y) { return ((long)x + y + 1) >> 1; }
DEVICE uint __uhadd(uint x, uint y) { return ((ulong)x + y) >> 1; }
DEVICE uint __urhadd(uint x, uint y) { return ((ulong)x + y + 1) >> 1; }
DEVICE uint __funnelshift_l(uint low, uint high, uint by) { return ((ulong)high << 32 | low) << (by & 31) >> 32; }
DEVICE uint __funnelshift_r(uint low, uint high, uint by) { return ((ulong)high << 32 | low) >> (by & 31); }

DEVICE uint __brev(uint x) {
    x = (x & 0x55555555) << 1 | (x >> 1 & 0x55555555);
    x = (x & 0x33333333) << 2 | (x >> 2 & 0x33333333);
    x = (x & 0x0f0f0f0f) << 4 | (x >> 4 & 0x0f0f0f0f);
    return x << 24 | (x & 0xff00) << 8 | (x >> 8 & 0xff00) | x >> 24;
}
DEVICE ulong __brevll(ulong x) { return (ulong)__brev(x) << 32 | __brev(x >> 32); }

DEVICE uint __byte_perm(uint low, uint high, uint nibbles) {
    ulong bytes = (ulong)high << 32 | low;
    uint picked = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) picked |= (bytes >> 8 * (nibbles >> 4 * i & 7) & 255) << 8 * i;
    return picked;
}

DEVICE int __dp4a(int a, int b, int sum) { return dot4(a, b, sum); }
DEVICE uint __dp4a(uint a, uint b, uint sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
    return sum;
}
