"""DeepSpeed lies in a folder of its own, because other libraries behave differently once they can import it.

``python -m tests.stacks.zero.installation`` compiles its CPU Adam, which takes over a minute. One test needs that.
"""

import os
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[3] / ".tools" / "deepspeed"


def import_deepspeed():
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
        os.environ["PATH"] += f"{os.pathsep}{FOLDER / 'bin'}"
    os.environ.update(DS_ACCELERATOR="cpu", TORCH_EXTENSIONS_DIR=str(FOLDER / "built"))
    import deepspeed

    # It would be compiled first, and then take the place of gloo.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It asks whether this CPU is fast at fp16, which is no matter here.
    deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True
    return deepspeed


def has_cpu_adam():
    return any(FOLDER.glob("built/**/cpu_adam.so"))


if __name__ == "__main__":
    import_deepspeed().ops.op_builder.CPUAdamBuilder().load()
