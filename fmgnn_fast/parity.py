"""The public part of the comparison of a back end with the float64 reference."""

from fmgnn_fast.diagnostics.parity import GRADIENT_TOLERANCE, VALUE_TOLERANCE, worst_errors

__all__ = ["GRADIENT_TOLERANCE", "VALUE_TOLERANCE", "worst_errors"]
