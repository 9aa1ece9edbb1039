"""The record of where a chunk of a distributed checkpoint lies. It is private, yet every `.metadata` file names it."""

from torch.distributed.checkpoint.filesystem import _StorageInfo

StorageInfo = _StorageInfo
