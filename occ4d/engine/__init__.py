"""Config loading, launching, checkpoints and hooks."""
