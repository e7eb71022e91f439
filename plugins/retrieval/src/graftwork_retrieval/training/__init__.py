"""The losses, hard-negative mining, teacher scores, synthetic queries and data-dependent defaults."""
