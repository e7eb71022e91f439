"""From a base and a task to a model: assembly, fresh rows, and the form of frozen weights."""
