"""Inside a server: bake what is missing, then load every kernel before the first request."""
