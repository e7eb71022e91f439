"""Starting, connecting and stopping the processes of a run."""
