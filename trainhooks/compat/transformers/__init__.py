"""The stages and the state that transformers' ``Trainer`` keeps in private, and that an exact resume needs.

No callback event is a safe point: the Trainer logs, evaluates and steps plateau schedulers after the last of them.
The `transformers` extra allows only tested versions, because these names may change in any other.
"""
