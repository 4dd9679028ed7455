"""GGUF, safetensors, folders and the hub. Containers know bytes, and nothing of what the tensors mean."""
