"""Ranking a corpus, and measuring the result."""
