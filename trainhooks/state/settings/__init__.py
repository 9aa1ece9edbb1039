"""The settings that optimizers and schedulers are built with, and changing them in a run that has begun."""
