"""Python functions compiled to vector machine code, and threads that run them.

    @task
    def scale(start: int, stop: int, x: Pointer, factor: float, width: int) -> None:
        for row in range(start, stop):
            for i in range(0, width, simd.lanes()):
                at = x + row * width + i
                simd.store(at, simd.load(at, simd.lanes(), count=width - i) * factor, count=width - i)

    scale(len(array), array, 2.0, array.shape[1])      # shares the rows among all cores

- `task` marks an entry point, and `jit` a function that tasks call. Numba compiles both: loops and branches go here.
- `inline` marks plain Python that runs while compiling and leaves straight vector code behind. Its loops unroll and
  its branches on constants vanish. All of `simd` and `bytewise` is of this kind.
- A `Tile` is a few rows of lanes held in registers. It has NumPy's operators and broadcasting.

Use `simd.minimum`, `simd.maximum` and the like for scalars too: Python's own are slow to compile, and fail for
people who set NUMBA_DISABLE_JIT. Give `range` a constant step, since any other may raise.

Machine code is cached on disk, and a process that finds all it needs there never imports Numba.
"""

from gpucore_cpu.native import bytewise, simd
from gpucore_cpu.native.compiler import inline, jit
from gpucore_cpu.native.forms import Form, current_form, read_streams, usable_forms, use_form
from gpucore_cpu.native.tasks import Program, Step, by_seat, in_turn, side_by_side, task
from gpucore_cpu.native.threads import thread_count
from gpucore_cpu.native.tiles import Pointer, Tile

__all__ = [
    "Form",
    "Pointer",
    "Program",
    "Step",
    "Tile",
    "by_seat",
    "bytewise",
    "current_form",
    "in_turn",
    "inline",
    "jit",
    "read_streams",
    "side_by_side",
    "simd",
    "task",
    "thread_count",
    "usable_forms",
    "use_form",
]
