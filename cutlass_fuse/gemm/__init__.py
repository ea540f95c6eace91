"""What a GEMM is, which tile configs can run it, and what each would cost."""
