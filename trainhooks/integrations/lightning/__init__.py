"""``TrainhooksCallback``: a ``Run`` around a Lightning trainer's fit."""

try:
    import lightning.pytorch  # noqa: F401
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "lightning":
        raise
    raise ModuleNotFoundError(
        "trainhooks.integrations.lightning needs Lightning. Install it with: pip install 'trainhooks[lightning]'",
        name="lightning",
    ) from error

from trainhooks.integrations.lightning.callback import TrainhooksCallback

__all__ = ["TrainhooksCallback"]
