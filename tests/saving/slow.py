"""Processors that stand for a slow disk and for a dead one."""

import threading
import time

import trainhooks as th


class Trickling(th.CheckpointProcessor):
    """The checkpoint of this name takes so long, during which bytes keep moving."""

    def __init__(self, name, seconds):
        super().__init__()
        self.name, self.seconds, self.is_slow = name, seconds, False

    def save_checkpoints(self, state, prefix):
        self.is_slow = prefix.endswith(self.name)
        return super().save_checkpoints(state, prefix)

    def save_model_state(self, state_dict, file):
        super().save_model_state(state_dict, file)
        for _ in range(int(self.seconds * 20) if self.is_slow else 0):
            time.sleep(0.05)
            file.write(b"\0")


class Stuck(th.CheckpointProcessor):
    def __init__(self):
        super().__init__()
        self.wake = threading.Event()

    def save_model_state(self, state_dict, file):
        self.wake.wait(100)
        super().save_model_state(state_dict, file)
