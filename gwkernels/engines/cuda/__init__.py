"""The native GPU engine: Triton and CUDA kernels, replayed from CUDA graphs."""

from gwkernels.engines.cuda.engine import CudaEngine

__all__ = ["CudaEngine"]
