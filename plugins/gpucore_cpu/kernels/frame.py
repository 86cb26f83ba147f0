"""What a launch and the machine code agree on."""

from typing import NamedTuple

from gpucore_cpu.kernels.variants import Variant

MARGIN = 1024  # bytes around shared memory and tallies: as far as a gang's idle lanes may stray from its running ones
TALLY_BYTES = 1 << 15  # of an array, from its start. Atomics spread more widely seldom contend.


class Header(NamedTuple):
    """The int64 words that come before a kernel's arguments.

    Each of the pool's threads has a seat in the workspace: shared memory, the monitor's state, tallies and contexts.
    """

    grid_x: int
    grid_y: int
    grid_z: int
    block_x: int
    block_y: int
    block_z: int
    threads: int = 0  # in a block
    gangs: int = 0
    run: int = 1  # the most blocks to do together
    workspace: int = 0
    seat_bytes: int = 0
    monitor_offset: int = 0
    contexts_offset: int = 0
    context_bytes: int = 0
    tallies_offset: int = 0
    tally_bytes: int = 0
    monitor: int = 0  # the address of its machine code
    granule: int = 0
    findings: int = 0  # the address of the monitor's
    printed: int = 0  # the address of printf's buffer
    printed_words: int = 0  # that its records may take


class Format(NamedTuple):
    """Of one printf."""

    texts: tuple[str, ...]
    conversions: tuple[str, ...]
    sizes: tuple[int, ...]  # of the arguments


class Built(NamedTuple):
    """One variant of a kernel, as the cache keeps it."""

    variant: Variant
    code: bytes
    context_bytes: int  # for a gang
    barriers: bool  # without any, gangs run one after another and can share a context
    instructions: int | None  # that a gang runs, if it has no loop
    scatters: bool  # or gathers
    formats: tuple[Format, ...]
    sites: tuple[str, ...]  # the lines that the monitor's numbers stand for
    tallied: tuple[int, ...]  # among the pointer parameters
    granule: int  # the smallest access to shared memory
