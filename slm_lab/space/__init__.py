"""The agent-environment-body space."""
