from fmgnn_fast.ops._rows import row_op as method

__all__ = ["method"]
