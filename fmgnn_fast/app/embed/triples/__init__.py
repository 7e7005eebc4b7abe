"""`embed` for the triples of a knowledge graph."""
