"""Algorithms that evolve a population, and learn from whole episodes' returns alone."""
