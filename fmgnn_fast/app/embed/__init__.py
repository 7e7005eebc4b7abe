"""Embeddings of a hierarchy or of a graph's distances, in few dimensions of curved space."""
