"""Sequences laid end to end, and attention that keeps them apart. No work goes to padding."""
