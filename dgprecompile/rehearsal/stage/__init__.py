"""What runs in the rehearsal's own process, around the engine. Nothing here knows an engine or a model."""
