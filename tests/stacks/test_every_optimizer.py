"""Every optimizer of torch.optim and of pytorch_optimizer, stopped and resumed in fp32 and in bf16."""

import inspect
import pkgutil
import re
from collections import Counter
from pathlib import Path

import pytest
import pytorch_optimizer
import torch
from torch import distributed, nn

import trainhooks as th
from tests.state.jobs import Job, warnings_in
from trainhooks.tensors.fingerprints import fingerprint

PAGE = Path(__file__).parents[2] / "docs" / "state.md"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
EXACT, DECLARED, TOLD, WRONG, UNUSABLE = OUTCOMES = "exact", "declared", "told", "silently wrong", "does not train"
# What an optimizer does only now and then has to happen on both sides of a stop, within nine steps.
SHORT_PERIODS = dict.fromkeys(
    (
        *("k", "keep_num", "memory_length", "grad_accu_steps", "inverse_steps", "steps_before_using_centered"),
        *("warmup_steps", "warmup_epoch", "update_interval", "update_period", "update_proj_gap"),
        *("precondition_frequency", "preconditioning_compute_steps", "start_preconditioning_step"),
    ),
    3,
)
LOW_RANK = {"rank": 2, "update_proj_gap": 3, "scale": 1.0, "projection_type": "std"}
SETTINGS = {
    "Alice": {"rank": 4, "leading_basis": 2},
    "APOLLO": LOW_RANK,
    "Fira": LOW_RANK,
    "GaLore": LOW_RANK,
    "LBFGS": {"max_iter": 2, "lr": 0.1},
    "SaRA": {"threshold": 0.2, "lr": 0.02},
    "AdaMod": {"lr": 1.0},
    "TRAC": {"s_prev": 0.01},
    "DAdaptSGD": {"d0": 0.1},
    **{name: {"d0": 0.02} for name in ("DAdaptAdaGrad", "DAdaptLion", "Prodigy")},
}


def optimizers_of(library):
    """Wrappers count too, though not all of them derive from Optimizer."""
    kinds = [kind for kind in vars(library).values() if isinstance(kind, type) and hasattr(kind, "zero_grad")]
    own = [kind for kind in kinds if kind.__module__.startswith(library.__name__) and hasattr(kind, "step")]
    return [kind for kind in own if kind is not torch.optim.Optimizer and not inspect.isabstract(kind)]


def build(kind, model):
    name, arguments = kind.__name__, inspect.signature(kind).parameters
    parameters = list(model.parameters())
    if kind is torch.optim.Muon:
        parameters = [value for value in parameters if value.ndim == 2]
    elif "Muon" in name or name == "AdaGO":
        parameters = [{"params": [value], "use_muon": value.ndim == 2} for value in parameters]
    elif name == "SpectralSphere":
        parameters = [value for value in parameters if value.ndim == 2]
    offered = {"params": parameters, "model": model, "num_data": 15, "num_iterations": 20, **SHORT_PERIODS}
    # Many defaults are too small to move a weight in bf16.
    if isinstance(rate := getattr(arguments.get("lr"), "default", None), float):
        offered["lr"] = max(rate, 0.02)
    if "optimizer" in arguments:
        offered["optimizer"] = torch.optim.AdamW(parameters, lr=0.02)
    offered["base_optimizer"] = torch.optim.AdamW
    if name == "GSAM":
        offered["base_optimizer"] = base = torch.optim.AdamW(parameters)
        rates = pytorch_optimizer.CosineScheduler(base, t_max=20, max_lr=0.01)
        offered["rho_scheduler"] = pytorch_optimizer.ProportionScheduler(rates, max_lr=0.01, max_value=0.1)
    return kind(**{key: value for key, value in offered.items() if key in arguments} | SETTINGS.get(name, {}))


class Trial(Job):
    width = 8

    def __init__(self, kind, dtype):
        self.kind, self.dtype = kind, dtype
        super().__init__()

    def make_model(self):
        if self.kind is torch.optim.SparseAdam:
            return nn.Embedding(4, 8, sparse=True).to(self.dtype)
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)).to(self.dtype)

    def make_optimizer(self):
        return build(self.kind, self.model)

    def at_top(self, epoch):
        getattr(self.optimizer, "train", list)()

    def at_bottom(self):
        getattr(self.optimizer, "eval", list)()

    def loss(self, x):
        return super().loss(x) if isinstance(self.model, nn.Sequential) else self.model(x.long() % 4).square().mean()

    def step(self, x):
        optimizer, name = self.optimizer, self.kind.__name__

        def closure():
            optimizer.zero_grad()
            with torch.enable_grad():
                loss = self.loss(x)
                loss.backward(create_graph=name in ("AdaHessian", "SophiaH"))
            return loss

        if "LOMO" in name:
            optimizer.fused_backward(self.loss(x), 0.01)
        elif name == "GSAM":
            optimizer.set_closure(nn.MSELoss(), x.to(self.dtype), x[:, :4].to(self.dtype))
            optimizer.step()
        elif name == "PCGrad":
            optimizer.pc_backward([self.loss(x), -self.loss(x + 1)])
            optimizer.step()
        elif name == "SafeFP16Optimizer":
            optimizer.backward(self.loss(x))
            optimizer.step()
        else:
            closure()
            optimizer.step(closure)
        optimizer.zero_grad()

    def result(self):
        return fingerprint(self.model.state_dict())

    def train_alone(self):
        """The same nine steps with no Run."""
        for epoch in range(3):
            self.at_top(epoch)
            for x in self.data():
                self.step(x)
            self.at_bottom()
        return self


def outcome(kind, dtype, folder, caplog):
    """One of ``OUTCOMES``, and what was said. The class that a refusal asks to have declared is declared."""
    try:
        alone = Trial(kind, dtype)
        start = alone.result()
        alone.train_alone()
    except Exception as error:
        return UNUSABLE, repr(error)
    if alone.result() == start or not all(value.isfinite().all() for value in alone.model.parameters()):
        return UNUSABLE, "its weights stay as they are, or become NaN"
    declared = []
    while True:
        caplog.clear()
        with torch.serialization.safe_globals(declared):
            try:
                Trial(kind, dtype).train(folder, stop=5, background=False)
            except th.UsageError as error:
                if not (asked := re.search(r"is a ([\w.]+), .*add_safe_globals", str(error))):
                    return TOLD, str(error)
                declared = [*declared, pkgutil.resolve_name(asked[1])]
                continue
            try:
                is_same = Trial(kind, dtype).train(folder, background=False).result() == alone.result()
            except Exception as error:
                # A refusal that comes only at the resume is too late.
                return TOLD if warnings_in(caplog) else WRONG, repr(error)
        if said := " ".join(warnings_in(caplog)):
            return TOLD, f"{'the same' if is_same else 'other'} bits: {said}"
        return (DECLARED if declared else EXACT) if is_same else WRONG, ""


@pytest.fixture
def _one_rank():
    """DeMo and DistributedMuon need a process group."""
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("_one_rank")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("library", [torch.optim, pytorch_optimizer], ids=lambda library: library.__name__)
def test_none_resumes_wrongly_in_silence_and_the_page_has_the_counts(tmp_path, caplog, library, dtype):
    found = {}
    for kind in optimizers_of(library):
        name = kind.__name__
        found[name], said = outcome(kind, DTYPES[dtype], tmp_path / name, caplog)
        if found[name] != EXACT:
            print(f"{name}: {found[name]}. {said}")
    assert [name for name in found if found[name] == WRONG] == []
    counts = Counter(found.values())
    row = [f"`{library.__name__}`", dtype, *(str(counts[result]) for result in OUTCOMES)]
    assert f"| {' | '.join(row)} |" in PAGE.read_text()


@pytest.mark.parametrize("dtype", DTYPES)
def test_optimizer_that_builds_schedulers_as_it_goes_hears_nothing(tmp_path, caplog, dtype):
    assert outcome(pytorch_optimizer.SPAM, DTYPES[dtype], tmp_path, caplog) == (EXACT, "")
