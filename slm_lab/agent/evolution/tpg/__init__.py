"""Tangled Program Graphs."""
