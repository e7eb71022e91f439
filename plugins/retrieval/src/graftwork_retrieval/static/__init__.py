"""The task `static`: one embedding for each token, distilled from a bi-encoder."""
