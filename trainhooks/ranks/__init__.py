"""Agreement across the processes of a job."""

from trainhooks.ranks.agreement import Ranks, current_rank
from trainhooks.ranks.contact import RanksError

__all__ = ["Ranks", "RanksError", "current_rank"]
