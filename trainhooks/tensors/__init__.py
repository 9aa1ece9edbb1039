"""Telling tensors apart: their names within a model, their ties, their fingerprints and their health."""
