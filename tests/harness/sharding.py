import math

import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def shard(model, parallel, mesh):
    if parallel == "tp":
        plan = {
            "first": ColwiseParallel(output_layouts=Replicate()),
            "last": RowwiseParallel(input_layouts=Replicate()),
        }
        return parallelize_module(model, mesh, plan)
    fully_shard(model.first, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def deepspeed_config(job):
    is_float16 = job.dtype is torch.float16
    if is_float16 and job.device == "cpu":  # the engine refuses it there, and yet it works
        import deepspeed

        type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
    offload = {"offload_optimizer": {"device": "cpu", "pin_memory": job.device != "cpu"}}
    scaling = {"initial_scale_power": int(math.log2(job.init_scale)), "loss_scale_window": 2, "hysteresis": 1}
    return {
        "fp16": {"enabled": True, **scaling} if is_float16 else {"enabled": False},
        "zero_force_ds_cpu_optimizer": False,  # which would have to be compiled
        "train_micro_batch_size_per_gpu": 6,
        "gradient_accumulation_steps": job.accumulate,
        "gradient_clipping": 0.5,
        "zero_optimization": {
            "stage": int(job.parallel[-1]),
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
            **(offload if job.offloads else {}),
        },
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": job.dtype is torch.bfloat16},
    }
