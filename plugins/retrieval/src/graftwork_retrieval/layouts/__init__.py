"""The layouts that come with the task, one to a file."""
