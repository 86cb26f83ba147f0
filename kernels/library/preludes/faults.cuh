// How a kernel tells the host of a failed assert or a bad index. gpucore/compiler/faults.py reads the report.

// The first fault of a launch is kept. `site` numbers the place in the source.
DEVICE void report(uint64_t* to, uint64_t program, int site, int target, int64_t index, int64_t length) {
    if (atomicCAS((uint*)to, 0, 1)) return;
    to[1] = program, to[2] = site, to[3] = target, to[4] = index, to[5] = length;
    to[6] = threadIdx.x, to[7] = threadIdx.y, to[8] = threadIdx.z;
    to[9] = blockIdx.x, to[10] = blockIdx.y, to[11] = blockIdx.z;
}
