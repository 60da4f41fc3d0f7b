"""Metrics, plots and the report, made from a run folder alone."""
