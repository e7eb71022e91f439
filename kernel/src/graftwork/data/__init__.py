"""What a task reads from (`Source`), and the prepared items that it gets back (`Dataset`)."""
