"""Measures what the guard costs on a clean step, beside what people would use instead."""

import argparse
import gc
import logging
import platform
from itertools import product

import diagnosis
import frameworks
import others
import plain
import torch
import ways
from work import NARROW, WORK

PARTS = ("ways", "scan", "plain", "others", "diagnosis", "frameworks")
DTYPES = ("float32", "bfloat16")
LARGE = ("ResNet-18", "GPT-2 small")

parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--ways", nargs="+", choices=list(ways.WAYS), default=list(ways.WAYS))
parser.add_argument("--narrow", nargs="+", choices=list(NARROW), default=list(NARROW))
parser.add_argument("--work", nargs="+", choices=list(WORK), default=list(WORK))
parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
parser.add_argument("--seconds", type=float, default=10, help="the least time for each table")
arguments = parser.parse_args()
logging.disable(logging.WARNING)

devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
gpu = f", {torch.cuda.get_device_name()}" if "cuda" in devices else ""
print(f"torch {torch.__version__}, {platform.machine()}, {torch.get_num_threads()} threads{gpu}")


def has_native_bfloat16():
    """oneDNN also claims it on any processor with AVX-512."""
    if platform.machine() == "x86_64":
        return torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def measure(table, names):
    for device, name, dtype_name in product(devices, names, arguments.dtypes):
        title, dtype = f"{name}, {dtype_name}, {device}", getattr(torch, dtype_name)
        emulated = device == "cpu" and dtype is torch.bfloat16 and not has_native_bfloat16()
        if emulated and name in LARGE and table is not plain.scan:
            print(
                f"\nleft out: steps of {title}, as this processor emulates bfloat16 and would hide any cost"
            )
            continue
        table(title, WORK[name], device, dtype, arguments.seconds)
        gc.collect()


if "ways" in arguments.parts:  # first, as it forks
    ways.table(arguments.ways, arguments.narrow, arguments.seconds)
if "scan" in arguments.parts:
    measure(plain.scan, arguments.work)
    for device in devices:
        plain.scaling(device, arguments.seconds)
if "plain" in arguments.parts:
    measure(plain.steps, arguments.work)
if "others" in arguments.parts:
    others.tables()
if "diagnosis" in arguments.parts:
    for device in devices:
        diagnosis.share_of_a_run(device)
        for title in diagnosis.MODELS:
            diagnosis.explained_step(title, device)
if "frameworks" in arguments.parts:  # last, as it leaves stopwatches in the guard
    frameworks.time_entry_points()
    measure(frameworks.steps, [name for name in arguments.work if name in LARGE])
