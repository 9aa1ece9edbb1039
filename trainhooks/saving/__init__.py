"""An open run's saves: the copy, the writer thread, the folder's checkpoints, and its outputs."""
