"""Data sets, tasks and the training loop behind the commands. Not a public interface."""
