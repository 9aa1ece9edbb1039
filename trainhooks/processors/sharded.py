"""``ShardedProcessor``: every rank writes its own part."""

from __future__ import annotations

from trainhooks.layouts.sharded import ShardedLayout
from trainhooks.processors.processor import CheckpointProcessor, layout_of


class ShardedProcessor(CheckpointProcessor):
    """For FSDP2 and other DTensor models: the pair is two ``torch.distributed.checkpoint`` folders.

    No rank gathers the state, and a checkpoint loads on any number of ranks. All ranks must see the run folder.
    In a subclass that overrides both ``save_model_state`` and ``load_model_state``, each rank calls them with its own
    shards. The same holds for the two methods of the trainer state.
    """


layout_of.register(ShardedProcessor, ShardedLayout)
