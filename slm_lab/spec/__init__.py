"""Reading and overriding spec files, the base settings model and the name registry."""
