"""The experiments of the paper, and the search for their settings."""
