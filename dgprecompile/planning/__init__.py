"""From a model and a server's flags to shapes and their Ms. Nothing here imports torch."""
