"""The loss, and what supplies it with negatives, scores, queries and defaults."""
