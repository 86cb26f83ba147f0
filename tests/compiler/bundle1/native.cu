__global__ void native(int* x) { *x = [] { return BY; }(); }
