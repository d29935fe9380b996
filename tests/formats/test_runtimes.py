"""What jaxoff says of vLLM and llama.cpp, and what PEFT makes of its exports."""

import warnings

import jax
import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.utils import match_name

import jaxoff
from jaxoff import Config, JaxoffError, JaxoffWarning
from jaxoff.formats.registry import FORMATS
from jaxoff.models.names import flatten
from jaxoff.models.params import abstract_leaves
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.qarray import is_quantized
from tests.formats.test_adapter_base import run_line
from tests.tiny import (
    EXHAUSTIVE,
    SQUARE,
    TOKENS,
    assert_same_logits,
    quantized,
    relative_error,
    rounded,
    save_tiny,
    torch_logits,
)

PACKED = {"format": "compressed-tensors"}


@pytest.mark.filterwarnings("ignore:Do not load")
@pytest.mark.parametrize(
    ("family", "settings", "runs", "note"),
    [
        ("llama", {}, True, None),
        ("llama", {"activation_bits": 8}, True, None),
        ("llama", {"bits": 4}, True, "--positive-scales"),
        ("llama", {"bits": 4, "positive_scales": True}, True, None),
        ("llama", {"bits": 4, "symmetric": False}, True, None),
        ("llama", {"bits": 3}, True, "not all by Marlin"),
        ("llama", {"bits": 6, "symmetric": False}, True, "not all by Marlin"),
        ("llama", {"format": "gptq"}, True, None),
        (
            "llama",
            {"format": "gptq", "bits": 3},
            False,
            "--bits 4 or 8, or --format compressed-tensors",
        ),
        ("llama", {"format": "gptq", "bits": 4, "symmetric": False}, False, "--symmetric"),
        ("llama", {"format": "dense"}, False, "--format compressed-tensors"),
        ("llama", {"grid": "mxfp4"}, True, "on Blackwell, MXFP4 runs with 4-bit activations"),
        ("llama", {"grid": "mxfp4", "activation_bits": 4}, True, None),
        ("mixtral", {"group_size": 32}, True, None),
        ("mixtral", {}, False, "Give a --group-size"),
        ("mixtral", {"bits": 3, "group_size": "channel"}, False, "Give a --group-size"),
        ("mixtral", {"grid": "fp8"}, False, "Add --activation-bits 8"),
        ("mixtral", PACKED | {"activation_bits": 8}, True, None),
        ("mixtral", PACKED | {"symmetric": False, "group_size": 32}, False, "Use --symmetric"),
        ("mixtral", {"rules": [("*.experts.*", "skip")]}, False, "Let no rule skip them"),
        ("qwen3_moe", {"rules": [("*.experts.*", "skip")]}, True, None),
        ("gpt2", {}, False, "--format gptq"),
        ("t5", {}, False, "no packed t5"),
    ],
)
def test_whether_vllm_runs_it_and_why_not(folder_of, family, settings, runs, note):
    planned = jaxoff.plan(folder_of(family), Config(method="rtn", **settings))
    assert ("vLLM" in planned.runtimes) == runs
    assert note in planned.runtime_notes["vLLM"] if note else "vLLM" not in planned.runtime_notes
    assert "llama.cpp" not in planned.runtimes
    assert "no: it needs --format gguf" in repr(planned)


@pytest.mark.parametrize(
    "settings",
    [
        {"average_bits": 5, "rules": [("*.k_proj", {"bits": 8})]},
        {"average_bits": 5, "rules": [("*.q_proj", {"symmetric": False})]},
        {"bits": 4, "rules": [("*.q_proj", {"symmetric": False})]},
        {"activation_bits": 8, "rules": [("*.1.*.up_proj", "skip")]},
    ],
)
def test_fused_layers_on_different_grids_keep_vllm_out(tmp_path, llama, settings):
    with pytest.warns(JaxoffWarning, match="vLLM fuses them"):
        planned = jaxoff.plan(llama, Config(data=TOKENS, **settings))
    assert "vLLM" not in planned.runtimes
    assert "Give them the same --rule" in planned.runtime_notes["vLLM"]
    if "average_bits" not in settings:
        with warnings.catch_warnings(action="ignore"):
            out = jaxoff.export(rounded(llama, **settings), tmp_path)
        assert "Do not serve this model with vLLM" in (out / "README.md").read_text()


@pytest.mark.parametrize(
    ("family", "grid", "caveat"),
    [
        ("llama", "mxfp4", "In vLLM on Blackwell, MXFP4 runs with 4-bit activations"),
        ("mixtral", "fp8", "Do not serve this model with vLLM: it takes FP8 experts only"),
    ],
)
def test_the_card_says_what_vllm_makes_of_a_float_grid(tmp_path, folder_of, family, grid, caveat):
    out = jaxoff.export(rounded(jaxoff.load(folder_of(family)), grid=grid), tmp_path)
    assert caveat in (out / "README.md").read_text()


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gemma4_text:experts", "model.layers.1.self_attn.v_proj"),
        ("qwen3_moe", "model.layers.0.mlp.gate_up_proj"),
    ],
)
def test_the_targets_have_the_names_that_only_vllm_looks_up(folder_of, family, name):
    params = jaxoff.load(folder_of(family))
    grids = dict.fromkeys(params.chain.layers, IntGrid(4, 32, True))
    shapes = params.with_leaves(abstract_leaves(params, grids))
    config = FORMATS["compressed-tensors"].quantization_config(shapes, for_peft=False)
    assert name not in params.chain.layers
    assert any(match_name(name, target) for target in config["config_groups"]["group_1"]["targets"])


@pytest.mark.parametrize(("kv_heads", "runs"), [(4, True), (2, False)])
def test_vllm_fuses_fp8_layers_only_at_the_ends_of_blocks(tmp_path, kv_heads, runs):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": kv_heads}
    cfg = Config.from_recipe("FP8_BLOCK", method="rtn")
    assert ("vLLM" in jaxoff.plan(save_tiny(tmp_path, "llama", **sizes), cfg).runtimes) == runs


def test_the_card_names_the_way_to_scales_that_are_all_positive(tmp_path):
    def scales_of(params):
        return np.concatenate(
            [leaf.scales.ravel() for leaf in flatten(params).values() if is_quantized(leaf)]
        )

    llama = jaxoff.load(save_tiny(tmp_path / "source", "llama", **SQUARE))
    signed = rounded(llama, bits=4)
    assert (scales_of(signed) < 0).mean() > 0.3
    assert (
        "--positive-scales"
        in (jaxoff.export(signed, tmp_path / "signed") / "README.md").read_text()
    )

    plain = rounded(llama, bits=4, positive_scales=True)
    fitted = quantized(llama, bits=4, symmetric=True, positive_scales=True)
    assert min(scales_of(plain).min(), scales_of(fitted).min()) > 0
    assert fitted.report.blocks[0].loss_after < 0.8 * fitted.report.blocks[0].loss_before
    out = jaxoff.export(fitted, tmp_path / "positive")
    assert "negative" not in (out / "README.md").read_text()
    assert_same_logits(fitted, transformers.AutoModelForCausalLM.from_pretrained(out))
    assert jax.tree.structure(jaxoff.load(out)) == jax.tree.structure(signed)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "flags",
    [
        ("--bits", 4),
        ("--bits", 4, "--rule", "*.down_proj:bits=8"),
        pytest.param(("--activation-bits", 8), marks=EXHAUSTIVE),
    ],
)
def test_the_line_that_lora_ga_prints_loads_and_trains(run, tmp_path, folder_of, llama, flags):
    np.save(data := tmp_path / "tokens.npy", TOKENS[:4])
    job = (
        "lora-ga",
        folder_of("llama"),
        tmp_path / "out",
        "--data",
        data,
        "--rank",
        2,
        "--gamma",
        256,
    )
    code, printed, _ = run(
        *job,
        "--target",
        "q_proj",
        "--target",
        "v_proj",
        "--quantize-base",
        "--method",
        "rtn",
        *flags,
    )
    assert code == 0
    model = run_line(printed.partition("in PEFT")[2])
    assert relative_error(torch_logits(model, input_ids=TOKENS), jaxoff.apply(llama, TOKENS)) < 0.5
    optimizer, ids, losses = (
        torch.optim.Adam(model.parameters(), 1e-2),
        torch.tensor(TOKENS[:4]),
        [],
    )
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode(
        "a"
    ) == llama.tokenizer.encode("a")


@pytest.mark.parametrize(
    "settings", [{"bits": 4, "rules": [("*.down_proj", {"bits": 8})]}, {"activation_bits": 8}]
)
def test_a_packed_base_that_peft_could_not_wrap_is_refused_before_the_work(llama, settings):
    cfg = Config(format="compressed-tensors", data=TOKENS, **settings)
    events = []
    with pytest.raises(JaxoffError, match="several grids, quantized activations"):
        jaxoff.lora_ga(llama, cfg, quantize_base=True, on_event=events.append)
    assert all(str(event).startswith("Device: ") for event in events)
