KERNEL void scale(GLOBAL float* x) { x[thread_index()] *= BY; }
