"""Several processes: who they are, how they start, and what they tell each other."""
