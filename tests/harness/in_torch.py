from contextlib import nullcontext

import torch
from torch import nn

import nanguard

from harness.job import Result, state_of


def clip(job, parameters):
    if job.clip == "norm":
        nn.utils.clip_grad_norm_(parameters, 0.5)
    elif job.clip == "value":
        nn.utils.clip_grad_value_(parameters, 0.1)


def on_device(batch, device):
    return {key: value.to(device) for key, value in batch.items()}


def distribute(job, model):
    if job.parallel == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if job.parallel == "fsdp1":
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(
            model, device_id=next(model.parameters()).device, use_orig_params=True
        )
    if job.parallel:
        from torch.distributed.device_mesh import init_device_mesh

        from harness.sharding import shard

        size = torch.distributed.get_world_size()
        if job.parallel == "hsdp":
            mesh = init_device_mesh(job.device, (2, size // 2), mesh_dim_names=("replicate", "shard"))
        else:
            mesh = init_device_mesh(job.device, (size,))
        return shard(model, job.parallel, mesh)
    return model


def train(job, options):
    model = distribute(job, job.build_model().to(job.device, job.dtype))
    optimizer, scheduler = job.build_optimizer(model.parameters())
    scaler = job.build_scaler() if job.precision == "16-mixed" else None
    autocast = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}.get(job.precision)
    guard = None if options is None else nanguard.protect(model, optimizer, scaler, **options)
    compute_loss = guard.watch(model) if guard else model
    skipped = []
    for index, batch in enumerate(job.batches(), 1):
        steps = index % job.accumulate == 0
        with model.no_sync() if job.parallel == "ddp" and not steps else nullcontext():
            with torch.autocast(job.device, autocast, enabled=autocast is not None):
                loss = compute_loss(on_device(batch, job.device)) / job.accumulate
            (scaler.scale(loss) if scaler else loss).backward()
        if not steps:
            continue
        if scaler and job.clip:
            scaler.unscale_(optimizer)
        if job.before_clipping:
            job.before_clipping(model)
        if job.parallel == "fsdp1":
            model.clip_grad_norm_(0.5)
        else:
            clip(job, model.parameters())
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.zero_grad()
        skipped.append(bool(guard and guard.step_was_skipped))
        if scheduler and not skipped[-1]:
            scheduler.step()
    return Result(state_of(model, optimizer, scheduler, scaler), guard, skipped, (model, optimizer))


def train_with_fabric(job, options):
    from lightning.fabric import Fabric

    ranks = {"strategy": "ddp", "devices": 2} if job.parallel else {"devices": 1}
    fabric = Fabric(accelerator=job.device, precision=job.precision, **ranks)
    if job.parallel:
        fabric.launch()
    model = job.build_model()
    optimizer, scheduler = job.build_optimizer(model.parameters())
    model, optimizer = fabric.setup(model, optimizer)
    guard = None if options is None else nanguard.protect(model, optimizer, **options)
    compute_loss = guard.watch(model) if guard else model
    skipped = []
    for batch in job.batches():
        optimizer.zero_grad()
        fabric.backward(compute_loss(fabric.to_device(batch)))
        fabric.clip_gradients(model, optimizer, max_norm=0.5)  # raises on a non-finite norm
        optimizer.step()
        skipped.append(bool(guard and guard.step_was_skipped))
        if not skipped[-1]:
            scheduler.step()
    return Result(state_of(model, optimizer, scheduler), guard, skipped, fabric)
