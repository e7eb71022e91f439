"""Reading queries, documents and relevance judgments, and turning them into examples and a corpus."""
