"""From a task's examples to batches: one pass over the data, the cache of prepared items, and the batch plan."""
