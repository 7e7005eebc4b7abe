"""Parity with the reference, profiling, and the plain PyTorch baseline."""
