"""Episodes as data: playing them, streaming them, storing them, and filling a replay with them."""
