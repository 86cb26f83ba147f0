// What follows a matrix product, on float16 rows COLUMNS wide: activation(sums + bias) + residual, then for
// epilogue_normed a layer or RMS norm. out may be sums or residual. If GATED, `ups` has the sums that are gated, whose
// bias follows the other.
// variants: COLUMNS=384,768 ACTIVATION=IDENTITY GATED=0
// variants: COLUMNS=1152 ACTIVATION=GELU GATED=1
// targets: sm_70+
#include "eights.cuh"

DEVICE Eight finished(const half* sums, const half* ups, const float* bias, const half* residual, int64_t row,
                      int column) {
    int64_t at = row * COLUMNS + column;
    Eight result = Eight().add(sums, at).add(bias, column).activate<ACTIVATION>();
    if (GATED) {
        Eight gated = Eight().add(ups, at).add(bias, COLUMNS + column);
        UNROLL for (int i = 0; i < 8; i++) result[i] *= gated[i];
    }
    return result.add(residual, at);
}

// A thread takes eight elements.
KERNEL void epilogue(const half* sums, OPTIONAL const half* ups, OPTIONAL const float* bias,
                     OPTIONAL const half* residual, half* out, int rows) {
    release_next_kernel();
    await_previous_kernel();
    int64_t at = thread_index() * 8, row = at / COLUMNS;
    if (row < rows) finished(sums, ups, bias, residual, row, at % COLUMNS).store(out, at);
}

// A warp takes a row, and keeps it in registers.
KERNEL void epilogue_normed(const half* sums, OPTIONAL const half* ups, OPTIONAL const float* bias,
                            OPTIONAL const half* residual, half* out, int rows, const float* gain,
                            OPTIONAL const float* shift, float epsilon, int centered) {
#define EACH_EIGHT                                                                                                     \
    UNROLL for (int j = 0, column = lane_index() * 8; j < (COLUMNS + 255) / 256;                                       \
                j++, column += 256) if (column < COLUMNS)
    release_next_kernel();
    int64_t row = thread_index() / 32;
    if (!row) EACH_EIGHT prefetch(gain + column), prefetch((shift ? shift : gain) + column);
    await_previous_kernel();
    if (row >= rows) return;

    Eight values[(COLUMNS + 255) / 256];
    float sum = 0, squares = 0;
    EACH_EIGHT values[j] = finished(sums, ups, bias, residual, row, column);
    EACH_EIGHT UNROLL for (int i = 0; i < 8; i++) sum += values[j][i];
    float mean = centered ? warp_sum(sum) * (1.f / COLUMNS) : 0;
    EACH_EIGHT UNROLL for (int i = 0; i < 8; i++) values[j][i] -= mean, squares += values[j][i] * values[j][i];
    float scale = rsqrtf(warp_sum(squares) * (1.f / COLUMNS) + epsilon);
    EACH_EIGHT {
        Eight gains = Eight().add(gain, column);
        UNROLL for (int i = 0; i < 8; i++) values[j][i] *= scale * gains[i];
        values[j].add(shift, column);
    }
    EACH_EIGHT values[j].store(out, row * COLUMNS + column);
}
