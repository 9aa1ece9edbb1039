"""The releases whose ``Trainer`` the adapter was tested with. The `transformers` extra has the same range."""

import logging

import transformers

from trainhooks.errors import UsageError

log = logging.getLogger(__name__)

OLDEST, NEWEST = (5, 10), (5, 27)


def check_release() -> None:
    """Most people have transformers already, and so never install the extra that would check this."""
    version = transformers.__version__
    release = tuple(int(number) for number in version.split(".")[:2])
    tested = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
    if release < OLDEST:
        raise UsageError(
            f"attach needs transformers {tested}, and this is {version}. Run `pip install 'trainhooks[transformers]'`."
        )
    if release > NEWEST:
        log.warning(
            "attach was tested with transformers %s, and this is %s. Run `trainhooks check-resume` on your script.",
            tested,
            version,
        )
