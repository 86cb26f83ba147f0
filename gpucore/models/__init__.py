"""Neural networks, beneath `llm` and `embedding`: from a checkpoint's files to a forward pass over the ops.

A family reads a `Config` and declares a `Model` of blocks, with a placeholder for each tensor. A `Loader` checks those
against the files, and gives the same `Model` with the tensors on a device.
"""
