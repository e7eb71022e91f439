"""The CPU device's faster equals of torch's layers, and its tuning of the heap."""
