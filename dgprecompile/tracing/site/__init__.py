"""Put on PYTHONPATH by `dgprecompile run --record`."""
