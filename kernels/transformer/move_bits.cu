// The op `move_bits`, whose file says what the tables hold. A thread makes one byte in each of ROWS rows, so that it
// reads its terms once. The grid is [bytes of a row, rows / ROWS].
#define ROWS 8

KERNEL void move_bits(GLOBAL const uint8_t* x, int rows, int x_bytes, GLOBAL const int2* targets, int count,
                      GLOBAL const int2* terms, int most_terms, int source_step, int target_step, GLOBAL uint8_t* out,
                      int out_bytes) {
    int item = blockIdx.x * blockDim.x + threadIdx.x, top = blockIdx.y * ROWS;
    if (item >= out_bytes) return;
    int step = item / count, index = item % count;
    int2 target = targets[index];
    uint values[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; row++) values[row] = target.y;

    for (int place = 0; place < most_terms; place++) {
        int2 term = terms[place * count + index];
        uint from = (uint)term.x + step * source_step, mask = term.y & 255, rotation = term.y >> 8 & 7;
        if (!mask || from >= (uint)x_bytes) break;
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            uint byte = x[(int64_t)min(top + row, rows - 1) * x_bytes + from];
            values[row] ^= byte * 257 >> rotation & mask;
        }
    }

    uint to = (uint)target.x + step * target_step;
    if (to >= (uint)out_bytes) return;
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        if (top + row < rows) out[(int64_t)(top + row) * out_bytes + to] = (uint8_t)values[row];
    }
}
