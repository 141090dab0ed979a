import torch
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DistributedType

from accelerate_nanguard import NanGuardPlugin

from harness.in_torch import distribute, on_device
from harness.job import Job, Result, state_of
from harness.sharding import deepspeed_config


def reset():
    """Accelerate keeps its settings in the process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def pass_for_gpus():
    """Asked for FSDP on CPU ranks, Accelerate silently uses DDP."""
    PartialState._shared_state.update(distributed_type=DistributedType.MULTI_GPU, device=torch.device("cpu"))


def make_accelerator(job=None, **settings):
    job = job or Job()
    reset()
    on_cpu, parallel = job.device == "cpu", job.parallel or ""
    PartialState(cpu=on_cpu)
    if parallel.startswith("fsdp"):
        if on_cpu:
            pass_for_gpus()
        extra = {"use_orig_params": True} if parallel == "fsdp1" else {}
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=int(parallel[-1]), cpu_ram_efficient_loading=False, **extra
        )
        settings["fsdp_plugin"] = plugin
    elif parallel.startswith("zero"):
        settings["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=deepspeed_config(job))
    else:
        settings["cpu"] = on_cpu
    mixed = {"bf16-mixed": "bf16", "16-mixed": "fp16"}.get(job.precision)
    accelerator = Accelerator(gradient_accumulation_steps=job.accumulate, mixed_precision=mixed, **settings)
    if mixed == "fp16":  # on the CPU it makes no scaler
        accelerator.scaler, accelerator.native_amp = job.build_scaler(), True
    expected = {"fsdp": DistributedType.FSDP, "zero": DistributedType.DEEPSPEED}.get(parallel[:4])
    assert expected in (None, accelerator.distributed_type)
    assert accelerator.num_processes == (torch.distributed.get_world_size() if parallel else 1)
    return accelerator


def prepare(accelerator, job):
    model = job.build_model().to(job.device, job.dtype)
    if job.parallel == "tp":  # Accelerate's own tensor parallelism takes only transformers models
        model = distribute(job, model)
        optimizer, scheduler = job.build_optimizer(model.parameters())
        return accelerator.prepare_model(model, evaluation_mode=True), *accelerator.prepare(
            optimizer, scheduler
        )
    return accelerator.prepare(model, *job.build_optimizer(model.parameters()))


def steps(accelerator, job, model, optimizer, scheduler, compute_loss=None):
    """The usual loop. Yields after each optimizer step."""
    for batch in job.batches():
        with accelerator.accumulate(model):
            accelerator.backward((compute_loss or model)(on_device(batch, job.device)))
            if accelerator.sync_gradients:
                if job.before_clipping:
                    job.before_clipping(model)
                if job.clip == "norm":
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                elif job.clip == "value":
                    accelerator.clip_grad_value_(model.parameters(), 0.1)
            optimizer.step()
            if scheduler:
                scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            yield


def train(job, options):
    accelerator = make_accelerator(job)
    guard = None if options is None else NanGuardPlugin(**options).attach(accelerator)
    model, optimizer, scheduler = prepare(accelerator, job)
    skipped = []
    for _ in steps(accelerator, job, model, optimizer, scheduler, guard and guard.watch(model)):
        skipped.append(bool(guard and guard.step_was_skipped))
        assert not guard or accelerator.scaler or accelerator.optimizer_step_was_skipped == skipped[-1]
    return Result(state_of(model, optimizer, scheduler, accelerator.scaler), guard, skipped, accelerator)
