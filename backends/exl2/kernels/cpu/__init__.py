"""The `cpu` kernels: Python that writes LLVM IR, which llvmlite compiles for the CPU at hand."""
