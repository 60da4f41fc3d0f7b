"""Runs: trials and searches, handing their sessions to an executor, and using what they have saved."""
