"""Data sets, splits, features, topology and sampling."""
