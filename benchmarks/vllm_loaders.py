"""Whether vLLM loads each export that `plan` lists it for, with the weights that jaxoff scored.

Each case is a random model of two blocks. vLLM loads its packed export and its dense one, and the
first must decode to the second. docs/benchmarks.md has the packages that this takes.
"""

import argparse
import re
import sys
import tempfile
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import absent_vllm
import jax
import torch
import transformers
from vllm_weights import first_difference

import jaxoff
from tests import tiny
from tests.formats.test_multimodal import TOWERS

CARDS = {"A100": (8, 0), "H100": (9, 0), "B200": (10, 0)}
FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "gpt2"),
    *tiny.WITHOUT_EXPERTS,
    *tiny.WITH_EXPERTS,
    *TOWERS,
)
# Each is a recipe's name or fields of `Config`.
SETTINGS = {
    **{name: name for name in ("W4A16", "W8A16", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK")},
    **{name: name for name in ("NVFP4A16", "NVFP4", "MXFP4A16", "MXFP4")},
    "fp8": {"grid": "fp8"},
    "fp8-blocks": {"grid": "fp8", "group_size": 128},
    "nf4": {"grid": "nf4", "format": "bitsandbytes"},
    "3": {"bits": 3},
    "4-asymmetric": {"bits": 4, "symmetric": False},
    "8-asymmetric": {"bits": 8, "symmetric": False},
    "mixed": {"bits": 4, "group_size": 64, "rules": [("*.layers.1.*", {"bits": 8})]},
    "skipped": {"bits": 4, "rules": [("*.layers.0.*", "skip")]},
    "kinds": {"bits": 4, "rules": [("*.layers.1.*", {"grid": "nvfp4"})]},
    "dense-attention": {"bits": 4, "rules": [("*attn*", "skip")]},
    "cache": {"bits": 4, "kv_cache_bits": 8},
    "gptq-4": {"bits": 4, "format": "gptq"},
    "gptq-8": {"bits": 8, "format": "gptq"},
    "gptq-3": {"bits": 3, "format": "gptq"},
    "gptq-4-asymmetric": {"bits": 4, "symmetric": False, "format": "gptq"},
}
INTEGER_GRIDS = {
    f"{bits}-{size}-{'symmetric' if symmetric else 'asymmetric'}": {
        "bits": bits,
        "group_size": size,
        "symmetric": symmetric,
    }
    for bits in range(2, 9)
    for size in (16, 32, 256, "channel")
    for symmetric in (True, False)
}
# By whether `plan` lists vLLM, and whether it loads. A plan lists it only if all the cards do.
_VERDICTS = {
    (True, True): "listed",
    (False, False): "refused",
    (False, True): "unlisted, loads",
    (True, False): "WRONGLY LISTED",
}
# The kernels take only such sizes as real models have.
_WIDTHS = ("hidden_size", "intermediate_size", "moe_intermediate_size", "n_embd")
_SIZES = {
    **dict.fromkeys(("shared_expert_intermediate_size", "q_lora_rank", "global_head_dim"), 256),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "v_head_dim"), 128),
    "head_dim": 64,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "kv_lora_rank": 512,
}
_OWN_SETTINGS = {
    "gemma4_text": {"hidden_size_per_layer_input": 128},
    "phi3": {"rope_parameters": {"rope_type": "default"}},
    "deepseek_v3": {"attention_bias": False, "topk_method": "noaux_tc"},
    "qwen3_5_text": {"attention_bias": False},
}


def save_source(folder: Path, family: str, width: int) -> Path:
    text_family, towers = TOWERS.get(family, (family, None))
    own = tiny.tiny_config(text_family).to_dict()
    wanted = _SIZES | dict.fromkeys(_WIDTHS, width)
    sizes = {name: size for name, size in wanted.items() if own.get(name)}
    config = tiny.tiny_config(text_family, **sizes | _OWN_SETTINGS.get(text_family, {}))
    auto = transformers.AutoModelForCausalLM
    if towers is not None:
        config = transformers.AutoConfig.for_model(family, text_config=config.to_dict(), **towers)
        auto = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    tiny.randomized(auto.from_config(config)).bfloat16().save_pretrained(folder)
    tiny.tiny_tokenizer(text_family).save_pretrained(folder)
    return folder


def config_of(settings: str | dict[str, object]) -> jaxoff.Config:
    common = {"method": "rtn", "data": tiny.TOKENS[:4]}
    if isinstance(settings, str):
        return jaxoff.Config.from_recipe(settings, **common)
    return jaxoff.Config(**{"format": "compressed-tensors"} | settings | common)


def try_in_vllm(params: jaxoff.Params, cfg: jaxoff.Config, scratch: Path) -> tuple[bool, str]:
    """Whether vLLM holds the quantized model, and with which kernels, or why not."""
    quantized = jaxoff.quantize(params, cfg)
    packed = jaxoff.export(quantized, scratch / "packed", cfg.format, overwrite=True)
    try:
        model = absent_vllm.load(packed)
    except Exception as error:  # noqa: BLE001 (vLLM refuses a model by any kind of error.)
        place = traceback.extract_tb(error.__traceback__)[-1]
        reason = " ".join(str(error).split())[:200]
        return False, f"{Path(place.filename).name}:{place.lineno} {type(error).__name__} {reason}"
    dense = jaxoff.export(quantized, scratch / "dense", "dense", overwrite=True)
    if name := first_difference(model, absent_vllm.load(dense)):
        return False, f"no error, and other values in {name}"
    if cfg.kv_cache_bits and not holds_cache_scales(model, quantized):
        return False, "no error, and other scales for the cache"
    return True, ", ".join(absent_vllm.kernels_of(model))


def holds_cache_scales(model: torch.nn.Module, quantized: jaxoff.Params) -> bool:
    """A loader may pass over a scale whose name it does not know, and keep its default."""

    def by_block(tensors: Mapping[str, Any]) -> dict[tuple[str, ...], float]:
        matches = (re.search(r"\.(\d+)\..*\.([kv])_scale$", name) for name in tensors)
        return {match.groups(): tensors[match.string].item() for match in matches if match}

    return by_block(dict(model.named_parameters())) == by_block(quantized.assets.tensors)


def is_wrongly_listed(family: str, name: str, params: jaxoff.Params, scratch: Path) -> bool:
    """Run one case, and print its line."""
    cfg = config_of((SETTINGS | INTEGER_GRIDS)[name])
    try:
        is_listed = "vLLM" in jaxoff.plan(params, cfg).runtimes
    except jaxoff.JaxoffError:
        return False  # There is no such export.
    loads, detail = try_in_vllm(params, cfg, scratch)
    print(f"{family:20} {name:22} {_VERDICTS[is_listed, loads]:16} {detail}", flush=True)
    return is_listed and not loads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--integer-grids", action="store_true", help="in place of --settings")
    parser.add_argument("--card", choices=CARDS, default="H100")
    parser.add_argument("--width", type=int, default=256, help="of the stream and the MLPs")
    args = parser.parse_args()
    names = list(INTEGER_GRIDS) if args.integer_grids else args.settings
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    faults = 0
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        absent_vllm.start(CARDS[args.card], scratch)
        for family in args.families:
            jax.clear_caches()  # A process can map only so many compiled programs.
            params = jaxoff.load(save_source(scratch / family, family, args.width))
            for name in names:
                faults += is_wrongly_listed(family, name, params, scratch)
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()
