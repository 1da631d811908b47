"""The parts of examples/serve.py. Start reading at command.py."""
