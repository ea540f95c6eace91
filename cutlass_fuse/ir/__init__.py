"""The fusion IR. It knows nothing of CUDA."""
