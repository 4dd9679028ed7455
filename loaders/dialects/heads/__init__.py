"""Decision models, embedders, rerankers and classifiers."""
