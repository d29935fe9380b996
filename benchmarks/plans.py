"""What `plan` gives for large models with data and without. These are estimates, not timings."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from random_models import DEEPSEEK_V3, LLAMA_2_7B, LLAMA_2_70B, LLAMA_3_8B, QWEN3_235B

import jaxoff
from jaxoff.core.sizes import format_bytes, format_seconds
from jaxoff.formats.json_files import write_json
from jaxoff.jobs.plan import Plan

# A job without a budget for the device is planned for this CPU.
JOBS = [
    ("Llama-3-8B", LLAMA_3_8B, None, "12GB"),
    ("Llama-3-8B", LLAMA_3_8B, "8GB", "16GB"),
    ("Llama-2-7B", LLAMA_2_7B, "16GB", "56GiB"),
    ("Llama-2-70B", LLAMA_2_70B, "16GB", "56GiB"),
    ("Llama-2-70B", LLAMA_2_70B, "80GB", "64GB"),
    ("Qwen3-235B-A22B", QWEN3_235B, "24GB", "64GB"),
    ("DeepSeek-V3", DEEPSEEK_V3, "24GB", "64GB"),
]


def plans(config: dict[str, Any], device: str | None, host: str) -> list[Plan]:
    """With as many token ids as the default draws from data, and with no data."""
    offload = jaxoff.Offload(device_memory=device, host_memory=host)
    tokens = np.ones((128, 2048) if device else (64, 256), int)
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), config)
        settings = (jaxoff.Config(bits=4, data=data, offload=offload) for data in (tokens, None))
        return [jaxoff.plan(folder, cfg, accelerator=device is not None) for cfg in settings]


def main() -> None:
    warnings.simplefilter("ignore", jaxoff.JaxoffWarning)
    heads = "budgets", "device", "host", "work folder", "time", "without data", "ratio", "placement"
    print("| |", " | ".join(heads), "|\n" + "|---" * (1 + len(heads)) + "|")
    for name, config, device, host in JOBS:
        given, written = plans(config, device, host)
        sizes = map(format_bytes, (given.device_bytes, given.host_bytes, given.disk_bytes))
        times = map(format_seconds, (given.seconds, written.seconds))
        ratio = f"{written.seconds / given.seconds:.2f}"
        cells = name, f"{device or 'a CPU'}, {host}", *sizes, *times, ratio, str(given.placement)
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
