"""Agents that are made of several learners: one for each task, or one for each body."""
