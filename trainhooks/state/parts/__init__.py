"""Each kind of state, with its capture and its restore side by side."""
