"""Whole jobs on CUDA against the same jobs on the CPU, each from an empty cache."""

import os
import tempfile
import time
from unittest.mock import patch

import torch

from benchmarks.common import Row, record

DEVICES = ("cpu", "cuda")
CPU_THREADS = 8
WIDE = "model=paper model.task=fashion_mnist model.epochs=4 threat.beta=0.02"
# The overrides, and the metric that shows whether the devices agree.
JOBS = {
    "default": ("", "asr"),
    "wide": (f"{WIDE} rounds=2 batch_size=64 pool=64 threat.queries=500", "asr_all"),
    "solve": ("study=leakage inversion=solve", "psnr"),
    "cafe": ("study=leakage inversion=cafe rounds=200", "psnr"),
    "labels": ("study=inference secret=labels", "leak_accuracy"),
    "features": ("study=inference secret=features", "leak_r2"),
}
WARM_UP = "model.epochs=1 rounds=1 pool=4 threat.queries=22"


def run() -> list[Row]:
    """Without a card there is only the CPU's half of the table."""
    devices = DEVICES if torch.cuda.is_available() else DEVICES[:1]
    for device in devices:
        measure(WARM_UP, "asr", device)  # imports, and the start of CUDA
    return [{"job": name} | measure(*JOBS[name], device) for name in JOBS for device in devices]


def measure(overrides: str, metric: str, device: str) -> Row:
    """In wall time, since CPU time leaves out the card's work."""
    threads = min(CPU_THREADS, os.cpu_count() or 1)
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, VFL_REPRO_HOME=home):
        started = time.perf_counter()
        result = record(f"{overrides} device={device} threads={threads} plots=false")
        seconds = time.perf_counter() - started
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else f"{threads} CPU threads",
        "torch": torch.__version__,
        "seconds": round(seconds, 2),
        "metric": metric,
        "value": result.metrics[metric],
    }
