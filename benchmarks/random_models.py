"""Checkpoints with random weights, written a tensor at a time, so that they can be larger than
memory.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxoff.formats.json_files import write_json
from jaxoff.formats.tensor_files import SHARD_BYTES, LazyTensor, write_shards
from jaxoff.models.families import architecture_for
from jaxoff.models.names import is_scale_name, torch_name

_LLAMA_2 = {
    "model_type": "llama",
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "dtype": "bfloat16",
}
LLAMA_2_7B = _LLAMA_2 | {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
}
LLAMA_2_70B = _LLAMA_2 | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_hidden_layers": 80,
}
LLAMA_3_8B = LLAMA_2_7B | {
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
}
QWEN3_235B = {
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_hidden_layers": 94,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
    "norm_topk_prob": True,
}
# Its experts and its attention have the defaults of its family.
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_attention_heads": 128,
    "num_hidden_layers": 61,
}


def llama_config(width: int, mlp_width: int, blocks: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": mlp_width, "num_hidden_layers": blocks}
    return {"model_type": "llama", "vocab_size": 8192, "num_attention_heads": width // 128} | sizes


def write_random_model(folder: Path, config: dict[str, Any], dtype: Any) -> Path:
    if folder.exists():
        return folder
    architecture = architecture_for(config)
    generator = np.random.default_rng(0)

    def values(name: str, shape: tuple[int, ...]) -> np.ndarray:
        noise = 0.07 * (generator.random(shape, np.float32) - 0.5)
        return (noise + is_scale_name(name)).astype(dtype)

    modules = []
    for name, shape in architecture.chain.shapes.items():
        stored = shape[::-1] if architecture.names.is_transposed(name) else shape
        modules.append({torch_name(name): LazyTensor(stored, dtype, partial(values, name, stored))})
    folder.mkdir()
    write_shards(folder, modules, SHARD_BYTES)
    write_json(folder / "config.json", config | {"dtype": np.dtype(dtype).name})
    return folder
