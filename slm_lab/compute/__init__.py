"""Running a step eagerly or compiled, flat weights and optimisers."""
