"""The folder that `dgprecompile run --record` puts on PYTHONPATH."""
