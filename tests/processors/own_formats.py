"""Processors with file formats of their own, as users write them."""

import io

import numpy as np
import torch

import trainhooks as th


class Npz(th.CheckpointProcessor):
    model_suffix = ".npz"

    def save_model_state(self, state_dict, file):
        np.savez(file, **{name: value.numpy() for name, value in state_dict.items()})

    def load_model_state(self, file):
        return {name: torch.from_numpy(value) for name, value in np.load(file).items()}


def scrambled(data):
    return (np.frombuffer(data, np.uint8) ^ 0x5A).tobytes()


class Scrambling:
    """Stands for encryption: both files keep their usual names, and hold nothing that torch can read."""

    def save_model_state(self, state_dict, file):
        torch.save(state_dict, buffer := io.BytesIO())
        file.write(scrambled(buffer.getvalue()))

    def load_model_state(self, file):
        return torch.load(io.BytesIO(scrambled(file.read())), weights_only=True)

    save_trainer_state, load_trainer_state = save_model_state, load_model_state


class Scrambled(Scrambling, th.CheckpointProcessor):
    pass


class ScrambledShards(Scrambling, th.ShardedProcessor):
    pass
