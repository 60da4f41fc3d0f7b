"""Recorded play: reading it, and an environment that stands still while an agent learns from it."""
