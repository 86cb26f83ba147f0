// What every kind of attention does with heads of SIZE: norm, rope and rounding, a warp a head; and reading the cache.
// Rope turns the first TURNED pairs, which are neighbours if INTERLEAVED, and otherwise lie TURNED apart.
#pragma once
#include "warp.cuh"

constexpr int PAGE = 64;
constexpr int ROOM = SIZE <= 64 ? 64 : SIZE <= 128 ? 128 : SIZE; // a head in shared memory, with zeros past its end
constexpr float NO_SCORE = -1e30f;                               // finite, so that the difference of two is not NaN

// CACHED is the cache's element: half, or int8_t for codes with scales (int8_cache.cuh).
#ifndef CACHED
#define CACHED half
#endif
#define IS_INT8_half 0
#define IS_INT8_int8_t 1
#define IS_INT8(type) IS_INT8_##type
#define EXPANDED(macro, argument) macro(argument)
#define INT8 EXPANDED(IS_INT8, CACHED)

// A lane's pairs of one head.
struct Head {
    static constexpr int PAIRS = ROOM / 64;
    float2 pairs[PAIRS];

    // Whether this lane's pair i is among the head's first `count`.
    static METHOD bool among(int i, int count) {
        return 32 * i + 32 <= count || 32 * i < count && 32 * i + lane_index() < count;
    }

    static METHOD int2 elements(int i) {
        int pair = 32 * i + lane_index();
        return !INTERLEAVED && among(i, TURNED) ? int2{pair, pair + TURNED} : int2{2 * pair, 2 * pair + 1};
    }

    template <class Element> static METHOD Head read(const Element* from) {
        Head head = {};
        UNROLL for (int i = 0; i < PAIRS; i++) {
            int2 at = elements(i);
            if (among(i, SIZE / 2)) head.pairs[i] = {load(from, at.x), load(from, at.y)};
        }
        return head;
    }

    // The cosine and sine for each pair.
    static METHOD Head turns(const float* frequencies, int position, float magnitude) {
        Head head;
        UNROLL for (int i = 0; i < PAIRS; i++) {
            head.pairs[i] = {1, 0};
            if (!among(i, TURNED)) continue;
            float angle = __fmul_rn(position, frequencies[32 * i + lane_index()]), whole = rintf(angle * 0.15915494f);
            angle = fmaf(whole, 1.7484555e-7f, fmaf(whole, -6.2831855f, angle)); // 2 pi in two parts
            head.pairs[i] = {__cosf(angle) * magnitude, __sinf(angle) * magnitude};
        }
        return head;
    }

    METHOD float inverse_rms(float epsilon) const {
        float squares = 0;
        for (float2 pair : pairs) squares += pair.x * pair.x + pair.y * pair.y;
        return rsqrtf(warp_sum(squares) / SIZE + epsilon);
    }

    METHOD void normalise(const Head& weight, float epsilon) {
        float rms = inverse_rms(epsilon);
        UNROLL for (int i = 0; i < PAIRS; i++) pairs[i].x *= rms * weight.pairs[i].x,
            pairs[i].y *= rms * weight.pairs[i].y;
    }

    METHOD void normalise(float epsilon) {
        float rms = inverse_rms(epsilon);
        for (float2& pair : pairs) pair.x *= rms, pair.y *= rms;
    }

    METHOD void turn(const Head& turns, float scale) {
        UNROLL for (int i = 0; i < PAIRS; i++) {
            float2 p = pairs[i], by = turns.pairs[i];
            if (32 * i < TURNED) p = {p.x * by.x - p.y * by.y, p.x * by.y + p.y * by.x};
            pairs[i] = {p.x * scale, p.y * scale};
        }
    }

    template <int WIDTH = SIZE, class Element> METHOD void write(Element* to) const {
        UNROLL for (int i = 0; i < PAIRS; i++) {
            int2 at = elements(i);
            if (among(i, WIDTH / 2)) store(to, at.x, pairs[i].x), store(to, at.y, pairs[i].y);
        }
    }
};

// -1, for padding, if a table of this width has no entry for the position.
DEVICE int position_within(int position, int table_width) {
    return (uint)position / PAGE < table_width ? position : -1;
}

// Apply it where an entry is used. At the load it would make the warp wait for entries that it fetches ahead.
DEVICE int nearest_page(int entry, int cache_pages) { return min(max(entry, 0), cache_pages - 1); }

// Which of the cache's heads is that of a position and a KV head.
DEVICE int64_t cache_slot(int page, int kv_head, int kv_heads, int position) {
    return ((int64_t)page * kv_heads + kv_head) * PAGE + position % PAGE;
}

// Starts to copy a uint4 or a float into shared memory, or zeros unless it `exists`.
template <class Piece> DEVICE void copy_piece(uint8_t* to, const Piece* from, bool exists) {
#if ASYNC && __CUDA_ARCH__ >= 800
    uint address = shared_address(to), bytes = exists ? sizeof(Piece) : 0;
    if (sizeof(Piece) == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from), "r"(bytes) : "memory");
#else
    *(Piece*)to = exists ? *from : Piece{};
#endif
}

// Ends one of the copies that `await_rows` counts.
DEVICE void commit_rows() {
#if ASYNC && __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// THREADS threads copy ROWS keys or values into shared memory, as `swizzled`, with zeros after the first `filled`.
// Of each they take the first TAKEN elements. A panel has room for PANEL rows.
template <int ROWS, int THREADS, int TAKEN = ROOM, int PANEL = ROWS, class Element>
DEVICE void copy_rows(uint8_t* to, const Element* from, int filled) {
    constexpr int EACH = 16 / sizeof(Element), PITCH = SIZE / EACH; // the elements of a piece, and the pieces of a row
    constexpr int ACROSS = TAKEN / EACH < THREADS ? TAKEN / EACH : THREADS, AT_ONCE = THREADS / ACROSS;
    int first = threadIdx.x % THREADS / ACROSS, column = threadIdx.x % ACROSS;
    if (SIZE < ROOM && column >= PITCH) filled = 0;
    UNROLL for (int down = 0; down < ROWS; down += AT_ONCE) {
        int row = first + down;
        if (ROWS % AT_ONCE && row >= ROWS) break;
        UNROLL for (int right = 0; right < TAKEN / EACH; right += ACROSS) {
            uint8_t* chunk = to + swizzled(first + down % 8, column, PANEL) + down / 8 * 1024 + right * PANEL * 16;
            copy_piece(chunk, (const uint4*)from + (first * PITCH + column) + down * PITCH + right, row < filled);
        }
    }
    commit_rows();
}

// Waits for this thread's part of all but the latest PENDING copies.
template <int PENDING> DEVICE void await_rows() {
#if ASYNC && __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}
