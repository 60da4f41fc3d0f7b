"""The assembled spec: its blocks, SLM Lab's vocabulary, its defaults, and what may change on resuming."""
