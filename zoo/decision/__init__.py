"""Decision models: System One requests and their answers."""
