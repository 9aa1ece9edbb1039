"""``attach``: a ``Run`` around the training of a Hugging Face ``Trainer``."""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise ModuleNotFoundError(
        "trainhooks.integrations.transformers needs transformers. "
        "Install it with: pip install 'trainhooks[transformers]'",
        name="transformers",
    ) from error

from trainhooks.integrations.transformers.attaching import attach

__all__ = ["attach"]
