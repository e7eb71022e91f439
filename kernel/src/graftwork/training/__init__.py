"""From a request to a finished run. Read `loop` and `step` first."""
