"""The built-in functions that an emitter supplies. The library, in kernels/library, derives all others from them.

`PURE` has the signatures of those that are expressions, by name, and `EFFECTS` of those that are statements.
The library calls each as `__builtin_NAME`. A toolchain's prelude may define a function of that name in the portable
language, and then its emitter never meets the intrinsic for those argument types.
"""

from typing import NamedTuple

from gpucore.compiler.tree import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, VOID, Scalar


class Signature(NamedTuple):
    result: Scalar
    parameters: tuple[Scalar, ...]
    atomic: bool = False  # a pointer to the result's type comes before the parameters, into global or shared memory


_FLOATS, _INTEGERS, _UNSIGNED = (FLOAT32, FLOAT64), (INT32, UINT32, INT64, UINT64), (UINT32, UINT64)


def _alike(names: str, count: int, types: tuple[Scalar, ...], atomic: bool = False) -> dict[str, list[Signature]]:
    return {name: [Signature(each, (each,) * count, atomic) for each in types] for name in names.split()}


POSITIONS = [f"{name}_{axis}" for name in ("thread", "block", "block_size", "grid_size") for axis in "xyz"]

PURE: dict[str, list[Signature]] = {
    # threadIdx, blockIdx, blockDim and gridDim. A warp is 32 threads in a row, counted with x fastest.
    **{name: [Signature(UINT32, ())] for name in [*POSITIONS, "lane"]},
    # As in C's maths library. rsqrt is 1 / sqrt.
    **_alike("fabs floor ceil trunc rint round sqrt rsqrt cbrt exp exp2 expm1 log log2 log10 log1p", 1, _FLOATS),
    **_alike("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc tgamma lgamma", 1, _FLOATS),
    **_alike("fmin fmax copysign pow atan2 hypot fmod remainder nextafter", 2, _FLOATS),
    **_alike("fma", 3, _FLOATS),
    "ldexp": [Signature(each, (each, INT32)) for each in _FLOATS],
    # Integers. clz(0) is the width, and mul_hi is the upper half of the whole product.
    **_alike("min max mul_hi", 2, _INTEGERS),
    **_alike("popcount clz", 1, _UNSIGNED),
    # The same bits as another type.
    "float_bits": [Signature(UINT32, (FLOAT32,)), Signature(UINT64, (FLOAT64,))],
    "bits_float": [Signature(FLOAT32, (UINT32,)), Signature(FLOAT64, (UINT64,))],
    # A float16 in the low 16 bits, rounded to nearest even.
    "half_to_float": [Signature(FLOAT32, (UINT32,))],
    "float_to_half": [Signature(UINT32, (FLOAT32,))],
}

EFFECTS: dict[str, list[Signature]] = {
    # Relaxed, and each gives the old value. atomic_cas takes the expected value, then the new one.
    **_alike("atomic_add", 1, (*_UNSIGNED, *_FLOATS), atomic=True),
    **_alike("atomic_min atomic_max", 1, _INTEGERS, atomic=True),
    **_alike("atomic_and atomic_or atomic_xor atomic_exchange", 1, _UNSIGNED, atomic=True),
    **_alike("atomic_cas", 2, _UNSIGNED, atomic=True),
    "fence": [Signature(VOID, ())],  # __threadfence
    "barrier": [Signature(VOID, ())],  # __syncthreads. Threads that have returned count as having arrived.
    # The first argument of these three is CUDA's mask of the lanes that take part. Each also orders their memory.
    "sync_warp": [Signature(VOID, (UINT32,))],
    "shuffle": [Signature(UINT32, (UINT32, UINT32, UINT32))],  # a value, and the lane below 32 whose value to get
    "ballot": [Signature(UINT32, (UINT32, BOOL))],  # a bit for each lane in the mask that is here and gives true
    "active_lanes": [Signature(UINT32, ())],  # __activemask
    # Stands on both sides of a store to volatile shared memory, for code that counts on a warp running in step.
    "warp_step": [Signature(VOID, ())],
}

WARP_EFFECTS = frozenset(["sync_warp", "shuffle", "ballot", "active_lanes", "warp_step"])
