"""Speech models: audio in, transcripts out."""
