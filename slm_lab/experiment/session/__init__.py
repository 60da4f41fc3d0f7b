"""A session: building and training one seed."""
