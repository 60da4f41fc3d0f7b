"""The assembled spec, and the sessions and trials that run it."""
