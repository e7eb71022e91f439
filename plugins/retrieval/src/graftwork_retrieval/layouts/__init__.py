"""The built-in layouts of retrieval data."""
