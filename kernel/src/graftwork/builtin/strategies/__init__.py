"""The choices of `train.strategy`."""
