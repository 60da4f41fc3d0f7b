"""Plots of a run's tables."""
