"""Nets that turn states into features. Algorithms add the heads."""
