import re
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode

import trainhooks as th


def test_entering_a_run_makes_the_first_call_of_every_mkl_function_on_one_element(tmp_path):
    """The race itself hits about one process in a hundred, which is too rare to wait for."""
    header = (Path(torch.__file__).parent / "include/ATen/cpu/vml.h").read_text()
    names = re.findall(r"^IMPLEMENT_VML_MKL\((\w+),", header, re.MULTILINE)
    calls = set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in names:
                calls.add((function.__name__, args[0].dtype, args[0].numel()))
            return function(*args, **(kwargs or {}))

    run = th.Run(tmp_path, model=torch.nn.Linear(1, 1), hooks=[])
    with Watch(), run:
        assert "sqrt" in names
        assert calls == {(name, dtype, 1) for name in names for dtype in (torch.float32, torch.float64)}
