// Kernels that the CPU's compiler was not tuned on.

__global__ void sobel(const unsigned char* image, float* out, int width, int height) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x == 0 || y == 0 || x >= width - 1 || y >= height - 1) return;
    const int weights[3][3] = {{-1, 0, 1}, {-2, 0, 2}, {-1, 0, 1}};
    int across = 0, down = 0;
    for (int j = 0; j < 3; j++)
        for (int i = 0; i < 3; i++) {
            int pixel = image[(y + j - 1) * width + x + i - 1];
            across += weights[j][i] * pixel;
            down += weights[i][j] * pixel;
        }
    out[y * width + x] = sqrtf(across * across + down * down);
}

__global__ void laplace(const double* u, double* out, size_t n) {
    size_t x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    size_t z = blockIdx.z * blockDim.z + threadIdx.z, i = (z * n + y) * n + x;
    if (x > 0 && y > 0 && z > 0 && x < n - 1 && y < n - 1 && z < n - 1)
        out[i] = u[i - 1] + u[i + 1] + u[i - n] + u[i + n] + u[i - n * n] + u[i + n * n] - 6 * u[i];
}

__global__ void darts(unsigned long long* out, int throws) {
    unsigned state = (blockIdx.x * blockDim.x + threadIdx.x) * 2654435761u, hits = 0;
    for (int i = 0; i < throws; i++) {
        state = state * 1664525u + 1013904223u;
        unsigned x = state >> 17, y = state >> 2 & 32767;
        if (x * x + y * y < 1u << 30) hits++;
    }
    atomicAdd(out, (unsigned long long)hits);
}

__global__ void fourier(const double* signal, double2* out, int n) {
    int k = blockIdx.x * blockDim.x + threadIdx.x;
    if (k >= n) return;
    double2 sum = {0, 0};
    for (int t = 0; t < n; t++) {
        double angle = -2 * M_PI * k * t / n;
        sum.x += signal[t] * cos(angle);
        sum.y += signal[t] * sin(angle);
    }
    out[k] = sum;
}

__global__ void warp_softmax(const float* x, float* out, int width) {
    int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    float top = -INFINITY, total = 0;
    for (int i = lane; i < width; i += 32) top = fmaxf(top, x[row * width + i]);
    for (int gap = 16; gap > 0; gap /= 2) top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, gap));
    for (int i = lane; i < width; i += 32) total += __expf(x[row * width + i] - top);
    for (int gap = 16; gap > 0; gap /= 2) total += __shfl_xor_sync(0xffffffff, total, gap);
    for (int i = lane; i < width; i += 32) out[row * width + i] = __expf(x[row * width + i] - top) / total;
}

__global__ void bitonic(const float* x, float* out) {
    __shared__ float keys[256];
    unsigned me = threadIdx.x;
    keys[me] = x[blockIdx.x * 256 + me];
    __syncthreads();
    for (unsigned run = 2; run <= 256; run *= 2)
        for (unsigned gap = run / 2; gap > 0; gap /= 2) {
            unsigned other = me ^ gap;
            if (other > me && (keys[me] > keys[other]) == ((me & run) == 0)) {
                float kept = keys[me];
                keys[me] = keys[other];
                keys[other] = kept;
            }
            __syncthreads();
        }
    out[blockIdx.x * 256 + me] = keys[me];
}

__global__ void select_positive(const float* x, int* order, int* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n && x[i] > 0) order[(unsigned)atomicAdd(out, 1) % n] = i;
}
