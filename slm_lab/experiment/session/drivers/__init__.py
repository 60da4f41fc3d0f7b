"""The kinds of session. Each advances, scores and summarises in its own way, and nothing else tells them apart."""
