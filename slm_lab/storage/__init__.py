"""The run folder, and state as trees of arrays."""
