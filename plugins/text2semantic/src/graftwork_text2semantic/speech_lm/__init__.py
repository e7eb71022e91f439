"""The task `speech-lm`."""
