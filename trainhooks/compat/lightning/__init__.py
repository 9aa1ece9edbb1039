"""The state that Lightning keeps in private, and that an exact resume needs.

Its own checkpoints leave out the place in the data and the half-summed metrics, and on a restart it guesses where in
the epoch it was. The `lightning` extra allows one minor version, because these names may change in any other.
"""
