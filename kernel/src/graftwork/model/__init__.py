"""From a base model and a task to a model: assembly, newly initialised rows, and the storage of frozen weights."""
