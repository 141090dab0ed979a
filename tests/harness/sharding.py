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
    return {
        "train_micro_batch_size_per_gpu": 6,
        "gradient_accumulation_steps": job.accumulate,
        "gradient_clipping": 0.5,
        "zero_optimization": {
            "stage": int(job.parallel[-1]),
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
        },
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": job.dtype is torch.bfloat16},
    }
