"""Arguments, the progress display and error printing."""
