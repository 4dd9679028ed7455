"""Language models: generation and chat."""
