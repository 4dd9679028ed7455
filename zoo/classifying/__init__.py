"""Texts, and pairs of a query and a document, to probabilities."""
