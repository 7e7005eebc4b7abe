"""The scalar formulas and their adjoints, on tensors with one row or pair in each element."""
