"""Training from Python: `train`, `open_run` and the run object that they give."""
