"""Whole steps through Lightning and Accelerate.

The guard's share is below the noise of a large model's step, so the time spent in its entry points is
measured as well.
"""

import queue
import statistics
import threading
from functools import partial, wraps

import lightning.pytorch as pl
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from plain import one_read
from timing import interleave, now, ratio, show
from torch.optim.optimizer import register_optimizer_step_post_hook
from work import build

from accelerate_nanguard import NanGuardPlugin
from lightning_nanguard import NanGuard
from lightning_nanguard._fit import Fit
from nanguard._core import clipping
from nanguard._core import step as core_step
from nanguard._core.backward import BackwardHooks
from nanguard._core.forward import ForwardHooks
from nanguard._diagnosis.extension import StepDiagnosis

ENTRY_POINTS = {
    core_step: ("judge", "finish", "check_early"),
    ForwardHooks: ("_begin", "_after_module"),
    BackwardHooks: ("enter", "leave"),
    clipping: ("_due_before_changing", "_check"),
    StepDiagnosis: ("after_forward",),
    Fit: ("before_batch", "after_batch"),
}


class Stopwatch:
    total, depth = 0.0, 0

    def around(self, method):
        @wraps(method)
        def timed(*args, **kwargs):
            start, self.depth = now(), self.depth + 1
            try:
                return method(*args, **kwargs)
            finally:
                self.depth -= 1
                self.total += 0 if self.depth else now() - start

        return timed

    def lap(self):
        total, self.total = self.total, 0.0
        return total


STOPWATCH = Stopwatch()


def time_entry_points():
    for owner, names in ENTRY_POINTS.items():
        for name in names:
            setattr(owner, name, STOPWATCH.around(getattr(owner, name)))


class Module(pl.LightningModule):
    """Waits before each batch until it is asked for a step, so that two fits can take turns."""

    def __init__(self, model):
        super().__init__()
        self.model, self.asked, self.done = model, queue.Queue(), queue.Queue()

    def on_train_batch_start(self, *_):
        self.done.put(None)
        if not self.asked.get():
            self.trainer.should_stop = True
            return -1

    def training_step(self, batch):
        return self.model(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-5)


def lightning(model, batch, device, guarded):
    module = Module(model)
    trainer = pl.Trainer(
        callbacks=[NanGuard()] if guarded else [],
        accelerator=device,
        devices=1,
        max_epochs=1,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    thread = threading.Thread(target=trainer.fit, args=(module, (batch for _ in iter(int, 1))), daemon=True)
    thread.start()
    module.done.get(timeout=600)

    def step():
        module.asked.put(True)
        module.done.get(timeout=600)

    return step, lambda: (module.asked.put(False), thread.join())


def accelerate(model, batch, device, guarded):
    AcceleratorState._reset_state(reset_partial_state=True)  # it remembers the first device
    accelerator = Accelerator(cpu=device == "cpu")
    guard = NanGuardPlugin().attach(accelerator) if guarded else None
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-5))

    def step():
        accelerator.backward(model(batch))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step, guard.remove if guard else accelerator.free_memory


def time_a_read(model, times, optimizer, *_):
    """Read the unguarded model's gradients within its step, where the caches are as cold as for the guard."""
    if optimizer.param_groups[0]["params"][0] is next(model.parameters()):
        start = now()
        one_read(model)
        times.append(now() - start)


def steps(title, make, device, dtype, seconds):
    for start in (lightning, accelerate):
        model, batch = build(make, device, dtype)
        plain, stop_plain = start(model, batch, device, guarded=False)
        guarded, stop_guarded = start(*build(make, device, dtype), device, guarded=True)
        inside, reads = [], []

        def timed(step, laps):
            step()
            laps.append(STOPWATCH.lap())

        with register_optimizer_step_post_hook(partial(time_a_read, model, reads)):
            times = interleave({"no guard": plain, "guarded": partial(timed, guarded, inside)}, seconds, 15)
        inside, reads = inside[2:], reads[2:]  # without the warm-up
        times["no guard"] = [step - read for step, read in zip(times["no guard"], reads, strict=True)]
        show(f"{start.__name__} step: {title}", times, "no guard")
        own = statistics.median(inside)
        share = own / statistics.median(times["no guard"])
        print(f"  {'inside the guard':<26}{1000 * own:>10.3f} ms   {share:.2%} of a step")
        print(f"  {'one read (sum)':<26}{1000 * statistics.median(reads):>10.3f} ms")
        print(f"  inside the guard to one read: {ratio(inside, reads)}")
        stop_plain()
        stop_guarded()
