import json
import shutil

import pytest

import jaxoff
from jaxoff import Config, Offload
from jaxoff.runtime import folders
from tests.tiny import config, rounded

LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}


@pytest.mark.parametrize(
    ("family", "format"), [("llama", "auto"), ("gpt2", "auto"), ("gpt2", "gptq"), ("t5", "auto")]
)
def test_sizes_from_the_config_alone(tmp_path, folder_of, work_root, family, format):
    shutil.copy(folder_of(family) / "config.json", tmp_path)
    planned = jaxoff.plan(tmp_path, config(format=format))
    assert (planned.samples, planned.seq_len) == (32, 12 if family == "t5" else 24)
    out = jaxoff.export(
        rounded(jaxoff.load(folder_of(family)), bits=3, symmetric=False, format=format),
        tmp_path / "out",
        format,
    )
    stored = (out / "model.safetensors").read_bytes()
    assert planned.output_bytes == len(stored) - 8 - int.from_bytes(stored[:8], "little")


def test_the_journal_is_as_large_as_planned(llama, work_root):
    jaxoff.quantize(llama, config())
    assert jaxoff.plan(llama, config()).disk_bytes == pytest.approx(
        folders.bytes_in(work_root), rel=0.25
    )


def test_a_70b_llama_fits_a_16_gb_card(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    cfg = Config(bits=4, offload=Offload(device_memory="16GB", host_memory="32GiB"))
    planned = jaxoff.plan(tmp_path, cfg, accelerator=True)
    assert planned.device_bytes <= 16e9
    assert planned.output_bytes == pytest.approx(39.5e9, rel=0.02)
    assert "vLLM" in planned.runtimes
