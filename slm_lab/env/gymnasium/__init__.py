"""Gymnasium environments: building them, and three ways to step their copies."""
