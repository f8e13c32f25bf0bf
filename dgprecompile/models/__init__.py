"""From a `config.json` to a description of the model's layers. No engine is known here."""
