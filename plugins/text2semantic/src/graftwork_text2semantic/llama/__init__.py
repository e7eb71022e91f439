"""The task `text2semantic`."""
