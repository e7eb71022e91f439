"""A cross-encoder, for reranking and as a teacher."""
