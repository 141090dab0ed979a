"""What the guard adds to a clean step through each way in, as a multiple of what an ``isfinite`` loop adds.

The models are narrow, so that Python is the cost, as it is on a GPU. Each contender trains in a process of
its own, and they take turns.
"""

import importlib
import itertools
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings

import torch
import torch.distributed as dist
from timing import interleave, interval
from torch import nn
from work import NARROW, build

import nanguard

STEPS = 100  # of a round, so that each has one of the guard's audits in it


def check_by_hand(parameters):
    is_finite = all(each.grad.isfinite().all() for each in parameters if each.grad is not None)
    if dist.is_initialized():  # ranks that are to skip a bad loss together have to agree
        dist.all_reduce(torch.tensor(float(is_finite)))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-5)


def protect(make, contender, tick):
    model, batch = build(make, "cpu", torch.float32)
    model = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = adamw(model)
    if contender == "guard":
        nanguard.protect(model, optimizer)
    while tick():
        optimizer.zero_grad()
        model(batch).backward()
        if contender == "by hand":
            check_by_hand(model.parameters())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def launcher(make, contender, tick):
    if contender == "guard":
        from nanguard._launch.command import Settings
        from nanguard._launch.process import Process

        Process(Settings({}, "nanguard_logs", only_accelerate=False)).start()
    protect(make, "no guard" if contender == "guard" else contender, tick)


def lightning(make, contender, tick):
    import lightning.pytorch as pl

    from lightning_nanguard import NanGuard

    model, batch = build(make, "cpu", torch.float32)

    class Module(pl.LightningModule):
        def training_step(self, batch):
            tick()
            self.log("loss", loss := self.model(batch), batch_size=1)
            return loss

        def configure_optimizers(self):
            return adamw(self)

    class ByHand(pl.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            check_by_hand(module.parameters())

    module = Module()
    module.model = model
    callbacks = {"guard": [NanGuard()], "by hand": [ByHand()]}.get(contender, [])
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = pl.Trainer(callbacks=callbacks, accelerator="cpu", max_epochs=1, gradient_clip_val=1.0, **quiet)
    trainer.fit(module, (batch for _ in itertools.count()))


def accelerate(make, contender, tick):
    from accelerate import Accelerator

    from accelerate_nanguard import NanGuardPlugin

    (model, batch), accelerator = build(make, "cpu", torch.float32), Accelerator(cpu=True)
    if contender == "guard":
        NanGuardPlugin().attach(accelerator)
    model, optimizer = accelerator.prepare(model, adamw(model))
    while tick():
        accelerator.backward(model(batch))
        if contender == "by hand":
            check_by_hand(model.parameters())
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def trainer(make, contender, tick):
    import transformers

    from accelerate_nanguard import NanGuardPlugin

    model, batch = build(make, "cpu", torch.float32)

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            tick()
            return model(inputs)

    class ByHand(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            check_by_hand(model.parameters())

    never = {"logging_strategy": "no", "save_strategy": "no", "disable_tqdm": True, "report_to": []}
    settings = {"use_cpu": True, "max_steps": 10**7, "remove_unused_columns": False}
    arguments = transformers.TrainingArguments("out", learning_rate=1e-5, **settings, **never)
    callbacks = {"guard": [NanGuardPlugin()], "by hand": [ByHand()]}.get(contender, [])
    Trainer(model, arguments, lambda _: dict(batch), range(10**6), callbacks=callbacks).train()


def sb3(make, contender, tick):
    """PPO with its own default policy, and so with as many rollout steps as its updates call for."""
    from stable_baselines3 import PPO

    from nanguard.sb3 import NanGuardCallback

    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=640, seed=0, device="cpu")  # 100 updates a rollout
    agent.policy.optimizer.register_step_post_hook(lambda *_: tick())
    if contender == "by hand":
        agent.policy.optimizer.register_step_pre_hook(lambda *_: check_by_hand(agent.policy.parameters()))
    agent.learn(10**8, callback=NanGuardCallback() if contender == "guard" else None)


# Each way's loop, its ranks, and a module that is slow to import.
WAYS = {
    "protect": (protect, 1, "torch._dynamo"),
    "Lightning": (lightning, 1, "lightning.pytorch"),
    "Accelerate": (accelerate, 1, "accelerate"),
    "Trainer": (trainer, 1, "transformers.trainer"),
    "launcher": (launcher, 1, "torch._dynamo"),
    "stable-baselines3": (sb3, 1, "stable_baselines3"),
    "two DDP ranks": (protect, 2, "torch._dynamo"),
}


def _serve(pipe, way, model, contender, rank, folder):
    """Train for ever, and time a round of steps whenever that is asked for."""
    (train, ranks, _), steps, start = WAYS[way], itertools.count(), 0.0
    clock = time.perf_counter if ranks > 1 else time.process_time
    os.chdir(folder)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if ranks > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", f"file://{folder}/{contender}", rank=rank, world_size=ranks)

    def tick():
        nonlocal start
        if (step := next(steps)) % STEPS == 0:
            if step:
                pipe.send((clock() - start) / STEPS)
            pipe.recv()
            start = clock()
        return True

    train(NARROW[model], contender, tick)


def cell(way, model, seconds):
    """Return each contender's times for a step. Call it before this process has run any backward."""
    importlib.import_module(WAYS[way][2])
    context, workers, rounds = multiprocessing.get_context("fork"), [], {}

    def round_on(pipes):
        for pipe in pipes:
            pipe.send(True)
        return max(pipe.recv() for pipe in pipes)

    with tempfile.TemporaryDirectory() as folder:
        try:
            for contender in ("no guard", "by hand", "guard"):
                pipes = []
                for rank in range(WAYS[way][1]):
                    ours, theirs = context.Pipe()
                    workers.append(
                        context.Process(target=_serve, args=(theirs, way, model, contender, rank, folder))
                    )
                    workers[-1].start()
                    theirs.close()
                    pipes.append(ours)
                rounds[contender] = lambda pipes=pipes: round_on(pipes)
            return interleave(rounds, seconds, at_least=5, self_timed=True, warm_up=1)
        finally:
            for worker in workers:
                worker.kill()
                worker.join()


def table(ways, models, seconds):
    print("\nwhat the guard adds to a clean step with clipping, to what an isfinite loop adds")
    for way, model in itertools.product(ways, models):
        if way == "stable-baselines3" and model != models[0]:  # which brings its own
            continue
        times = cell(way, model, seconds)
        plain = times["no guard"]
        hand, guard = (
            [a - b for a, b in zip(times[each], plain, strict=True)] for each in ("by hand", "guard")
        )
        low, middle, high = (each / statistics.median(hand) for each in interval(guard))
        step, hand, guard = (1e6 * statistics.median(each) for each in (plain, hand, guard))
        added = f"step {step:7.0f} us, loop +{hand:5.0f}, guard +{guard:5.0f}"
        name = "its own policy" if way == "stable-baselines3" else model
        print(
            f"  {way:<18}{name:<20}{added}: {middle:.2f} ({low:.2f} to {high:.2f}), {len(plain)} rounds",
            flush=True,
        )
