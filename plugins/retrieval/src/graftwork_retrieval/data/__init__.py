"""Queries, documents and judgments, from any of the usual formats to examples and a corpus."""
