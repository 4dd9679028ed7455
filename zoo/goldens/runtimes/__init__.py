"""llama.cpp and transcribe.cpp."""
