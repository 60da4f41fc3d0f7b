"""The loop, and evaluation on it."""
