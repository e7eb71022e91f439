"""Reranking: a cross-encoder reads a query and a passage together, and scores the pair."""
