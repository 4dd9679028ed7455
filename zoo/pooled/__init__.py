"""Embedding, reranking and classifying: the heads that make one vector of a whole text."""
