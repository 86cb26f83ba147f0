"""The C API. `gpucore.h` declares it, `library` builds it, and `functions` is what its calls do."""
