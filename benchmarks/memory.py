"""How the scripts measure memory."""

import gc
import json
import os
import tempfile
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import torch

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # keeps the profiler's chatter out of the tables


def status_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def resident_mib() -> float:
    gc.collect()
    return status_mib("VmRSS")


def tensor_bytes(call: Callable[[], object]) -> int:
    """The most that torch's allocator holds during the call, above what it held before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    changes = sorted((event for event in events if event.get("name") == "[memory]"), key=lambda event: event["ts"])
    return max(accumulate((event["args"]["Bytes"] for event in changes), initial=0))
