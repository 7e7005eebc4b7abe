"""One `Settings`, one task of each kind and one loop, for every model and every graph."""
