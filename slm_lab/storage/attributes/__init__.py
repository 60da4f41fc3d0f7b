"""Saving the plain attributes of any object: an environment, an algorithm, a net or a memory."""
