"""The processes that `torchrun` starts: how they meet, and how they divide large tables."""
