// out = (residual + branch_norm(routed_norm(routed) + shared_norm(shared))) * scale, as Gemma 4 ends a layer.
// A block takes a token, and each thread CHUNKS float4s of it.
// targets: sm_75+
// variants: CHUNKS=1
#include "warp.cuh"

// A thread's part of a row.
struct Part {
    float4 chunks[CHUNKS];

    // Where there is no `row`, all are `otherwise`.
    METHOD Part(const float4* row, int64_t start, int width, float otherwise) {
        UNROLL for (int i = 0; i < CHUNKS; i++) {
            int at = i * blockDim.x + threadIdx.x;
            chunks[i] = row && 4 * at < width ? row[start + at] : float4{otherwise, otherwise, otherwise, otherwise};
        }
    }

    METHOD void share_squares(float* scratch) const {
        float sum = 0;
        UNROLL for (int i = 0; i < CHUNKS; i++) sum += sum_of_squares(chunks[i]);
        sum = warp_sum(sum);
        if (!lane_index()) scratch[threadIdx.x / 32] = sum;
    }
};

KERNEL void MAX_THREADS(1024)
    experts_join(const float4* routed, OPTIONAL EARLY const float4* routed_norm, float routed_epsilon,
                 OPTIONAL const float4* shared, OPTIONAL EARLY const float4* shared_norm, float shared_epsilon,
                 OPTIONAL EARLY const float4* branch_norm, float branch_epsilon, const float4* residual,
                 OPTIONAL EARLY const float* scale, float4* out, int width) {
    SHARED float scratch[3][32];
    release_next_kernel();
    Part routed_gains(routed_norm, 0, width, 1), shared_gains(shared_norm, 0, width, 1),
        gains(branch_norm, 0, width, 1);
    float factor = scale ? *scale : 1;
    int64_t start = (int64_t)blockIdx.x * width / 4;
    await_previous_kernel();
    Part sum(routed, start, width, 0), other(shared, start, width, 0), stream(residual, start, width, 0);
    auto rms = [&](int which, bool normed, float epsilon) {
        float squares = warp_sum(lane_index() < blockDim.x / 32 ? scratch[which][lane_index()] : 0);
        return normed ? rsqrtf(__fdividef(squares, width) + epsilon) : 1;
    };

    sum.share_squares(scratch[0]), other.share_squares(scratch[1]);
    __syncthreads();
    float routed_rms = rms(0, routed_norm, routed_epsilon), shared_rms = rms(1, shared_norm, shared_epsilon);
    UNROLL for (int i = 0; i < CHUNKS; i++) sum.chunks[i] =
        sum.chunks[i] * routed_rms * routed_gains.chunks[i] + other.chunks[i] * shared_rms * shared_gains.chunks[i];
    sum.share_squares(scratch[2]);
    __syncthreads();
    float branch_rms = rms(2, branch_norm, branch_epsilon);
    UNROLL for (int i = 0; i < CHUNKS; i++) {
        int at = i * blockDim.x + threadIdx.x;
        if (4 * at < width)
            out[start + at] = (sum.chunks[i] * branch_rms * gains.chunks[i] + stream.chunks[i]) * factor;
    }
}
