// Checks each row of x [rows, width] and copies it to out, at unit length if `unit`. GROUP threads a row; out may be x.
// variants: GROUP=4,32,256

KERNEL void admit_rows(GLOBAL const float* x, GLOBAL float* out, GLOBAL uint8_t* faults, int64_t rows, int64_t width,
                       int unit, float limit) {
    SHARED float scratch[256];
    int64_t row = thread_index() / GROUP, first = row * width + threadIdx.x % GROUP;
    int64_t end = row < rows ? (row + 1) * width : 0; // spare threads must still reach the reductions

    float peak = 0, squares = 0;
    for (int64_t i = first; i < end; i += GROUP) peak = fmaxf(peak, x[i] == x[i] ? fabsf(x[i]) : INFINITY);
    peak = group_max(peak, GROUP, scratch);
    int fault = peak == INFINITY ? 1 : !unit && peak > limit ? 2 : 0;
    bool blank = fault || peak == 0;

    // Dividing by the peak first keeps the squares from overflowing or vanishing.
    for (int64_t i = first; unit && !blank && i < end; i += GROUP) squares += (x[i] / peak) * (x[i] / peak);
    float length = sqrtf(group_sum(squares, GROUP, scratch));
    for (int64_t i = first; i < end; i += GROUP) out[i] = blank ? 0 : unit ? x[i] / peak / length : x[i];
    if (row < rows && threadIdx.x % GROUP == 0) faults[row] = fault;
}
