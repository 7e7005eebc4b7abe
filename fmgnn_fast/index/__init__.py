"""`fmgnn_fast.Index`: approximate nearest neighbours by the true distance."""
