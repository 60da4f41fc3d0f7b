"""Agents: an algorithm, a memory and nets, each chosen by name."""
