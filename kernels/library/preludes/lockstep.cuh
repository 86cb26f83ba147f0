// Warps for a device that has none. Every thread of the block calls these, and says whether it is `active`.

__shared__ uint slots[MAX_BLOCK];
__shared__ uint wanted;

DEVICE uint rank() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
DEVICE uint last_rank() { return blockDim.x * blockDim.y * blockDim.z - 1; }

DEVICE uint shuffle(bool active, uint mask, uint value, uint lane) {
    slots[rank()] = value;
    __syncthreads();
    uint got = slots[min((rank() & ~31) | (lane & 31), last_rank())];
    __syncthreads();
    return got;
}

DEVICE uint ballot(bool active, uint mask, bool vote) {
    slots[rank()] = active && vote;
    __syncthreads();
    uint votes = 0, first = rank() & ~31;
    for (uint lane = 0; lane < 32; lane++) votes |= (first + lane <= last_rank() ? slots[first + lane] : 0) << lane;
    __syncthreads();
    return votes & mask;
}

DEVICE uint active_lanes(bool active) { return ballot(active, 0xffffffff, true); }

DEVICE bool anyone(bool active) {
    if (rank() == 0) wanted = 0;
    __syncthreads();
    if (active) atomicOr(&wanted, 1);
    __syncthreads();
    bool any = wanted;
    __syncthreads();
    return any;
}
