"""Reading and writing checkpoints. Containers know bytes, dialects know names, and the registry joins them."""
