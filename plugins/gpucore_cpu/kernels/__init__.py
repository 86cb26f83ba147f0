"""Portable kernels, compiled to vector machine code.

A block's threads are cut into gangs of up to 32, and a gang runs in the lanes of vectors.

- `toolchain` and `launcher` face the core. With a warm cache, nothing below is imported.
- `variants` are the ways to cut a block, and `survey` finds what limits the choice.
- `translation` walks the tree, inside the loops that `schedule` writes.
- `values` and `lanes` follow how each value differs across lanes, and `flow` masks the lanes that part ways.
- `memory`, `private`, `atomics`, `tallies`, `builtins` and `maths` choose instructions from that knowledge.
- `barriers` saves a gang's registers while the others run, and `building` hands the result to LLVM.
- `printing` and `monitor` take what `reporting` has the kernel send.
"""
