"""An adapter finds its base after a move, notices another, and loads by the line that we print."""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import peft
import pytest
import torch
import transformers

import jaxoff
import jaxoff_torch
from jaxoff import JaxoffError, JaxoffWarning
from jaxoff.formats import source
from jaxoff.formats.adapter_base import published_config
from jaxoff.formats.peft import Adapter
from jaxoff.jobs.adapters import peft_line, save_adapter, target_layers
from jaxoff.jobs.lora_ga import LoraGA
from jaxoff.runtime.identity import model_digest
from tests.formats.test_gguf import model_of
from tests.formats.test_multimodal import TOWERS, save_multimodal
from tests.formats.test_published import BLOCKS, CHANNELS, as_fp8
from tests.tiny import (
    FAMILIES,
    TOKENS,
    VOCABULARY,
    WITH_EXPERTS,
    WITHOUT_EXPERTS,
    assert_same_leaves,
    assert_same_logits,
    case,
    inputs_for,
    relative_error,
    rounded,
    save_tiny,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:peft",
    "error::jaxoff.JaxoffWarning",
    "ignore:Do not load this model with transformers",
)
FIXTURES = Path(__file__).parents[1] / "fixtures"


def factors(base):
    generator = np.random.default_rng(0)
    pairs = {}
    for layer in target_layers(base.chain, "*"):
        rows, columns = base.chain.shapes[f"{layer}.kernel"]
        a = generator.normal(0, 0.1, (rows, 2)).astype(np.float32)
        pairs[layer] = a, generator.normal(0, 0.1, (2, columns)).astype(np.float32)
    return pairs


def save(base, folder, format="auto"):
    """Save a random adapter as `finetune` saves a trained one."""
    adapter = Adapter.of(base.architecture, factors(base), 2, 4.0)
    save_adapter(adapter, base, model_digest(base), folder, format, overwrite=False)
    return folder


def run_line(line):
    """The model that a printed line gives, with the imports that a user would make."""
    names = {"jaxoff": jaxoff, "jaxoff_torch": jaxoff_torch, "PeftModel": peft.PeftModel}
    for name in re.findall(r"AutoModel\w*|GenerationConfig", line):
        names[name] = getattr(transformers, name)
    exec(line.strip(), names)
    return names["model"]


@pytest.fixture
def other(tmp_path):
    return save_tiny(tmp_path / "other", "llama", seed=1)


@pytest.mark.parametrize("has_record", [True, False])
def test_a_renamed_adapter_keeps_its_own_base(tmp_path, llama, other, has_record):
    expected = jaxoff.load(save(rounded(llama), tmp_path / "run"))
    first = (tmp_path / "run").rename(tmp_path / "first")
    if not has_record:
        (first / "jaxoff.json").unlink()
    assert_same_leaves(jaxoff.load(first), expected)
    save(rounded(jaxoff.load(other)), tmp_path / "run")
    assert_same_leaves(jaxoff.load(first), expected)


def test_a_base_that_moved_with_its_adapter_is_found(tmp_path, folder_of, other):
    project = tmp_path / "project"
    base = shutil.copytree(folder_of("llama"), project / "models" / "small")
    expected = jaxoff.load(save(jaxoff.load(base), project / "runs" / "first"))
    moved = project.rename(tmp_path / "moved")
    assert_same_leaves(jaxoff.load(moved / "runs" / "first"), expected)
    shutil.copytree(other, base)
    assert_same_leaves(jaxoff.load(moved / "runs" / "first"), expected)


def test_another_model_is_noticed(tmp_path, folder_of, llama, other):
    base = shutil.copytree(folder_of("llama"), tmp_path / "model")
    expected = jax.tree.map(np.array, jaxoff.load(save(jaxoff.load(base), tmp_path / "adapter")))
    (tmp_path / "deeper").mkdir()
    adapter = (tmp_path / "adapter").rename(tmp_path / "deeper" / "adapter")
    assert_same_leaves(jaxoff.load(adapter), expected)

    weights = base / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + np.float32(1).tobytes())
    with pytest.raises(JaxoffError, match="other weights than those of .*model.*--adapter"):
        jaxoff.load(adapter)
    jaxoff.export(rounded(llama), base, overwrite=True)
    with pytest.raises(JaxoffError, match="has moved or changed"):
        jaxoff.load(adapter)
    shards = jaxoff.export(llama, tmp_path / "shards", shard_bytes=50_000)
    assert_same_leaves(jaxoff.load(shards, adapter=adapter), expected)
    with pytest.warns(JaxoffWarning, match="one model in different precisions"):
        jaxoff.load(base, adapter=adapter)
    with pytest.raises(JaxoffError, match="remove its jaxoff.json"):
        jaxoff.load(other, adapter=adapter)
    (adapter / "jaxoff.json").unlink()
    jaxoff.load(other, adapter=adapter)


def test_lora_ga_takes_no_base_but_its_shifted_one(tmp_path, folder_of, llama):
    out = LoraGA(rounded(llama), factors(llama), 2, 4.0).save(tmp_path / "out")
    with pytest.raises(JaxoffError, match="from LoRA-GA"):
        jaxoff.load(folder_of("llama"), adapter=out)
    dense = jaxoff.export(jaxoff.load(out / "base"), tmp_path / "dense", "dense")
    assert_same_leaves(jaxoff.load(dense, adapter=out), jaxoff.load(out))


def test_the_record_does_not_speak_for_what_peft_saved_over_it(tmp_path, llama, other):
    out = save(rounded(llama), tmp_path / "out")
    settings = peft.LoraConfig(init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(other), settings)
    model.save_pretrained(out)
    assert_same_logits(jaxoff.load(out), model)


@pytest.mark.parametrize("fixture", ["adapter-v1", "adapter-unrecorded"])
def test_the_adapters_of_releases_open(fixture):
    """Each adds 0.25 * 0.5 to one layer of a base that was written elsewhere."""
    layers = [
        jaxoff.load(FIXTURES / name)["model"]["layers"]["0"]["mlp"]["up_proj"]["kernel"]
        for name in (fixture, "export-v1/compressed-tensors")
    ]
    np.testing.assert_array_equal(layers[0], layers[1].dequantize() + 0.125)


@pytest.mark.parametrize("is_inside", [True, False])
def test_what_is_published_has_no_path_and_still_loads(tmp_path, folder_of, monkeypatch, is_inside):
    base = jaxoff.load(shutil.copytree(folder_of("llama"), tmp_path / "private" / "model"))
    if is_inside:
        base = rounded(base)
    out = save(base, tmp_path / "private" / "out")
    expected = jaxoff.load(out)
    (out / "adapter_config.json").write_bytes(published_config(out / "adapter_config.json"))
    for path in filter(Path.is_file, out.rglob("*")):
        assert b"private" not in path.read_bytes(), path
    snapshot = tmp_path / "snapshot"

    def download(_hub_id, _revision, patterns, **_):
        for path in (path for pattern in patterns for path in out.glob(pattern)):
            copy = snapshot / path.relative_to(out)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if not copy.exists():
                shutil.copy(path, copy)
        return snapshot

    monkeypatch.setattr(source, "download", download)
    if is_inside:
        assert_same_leaves(jaxoff.load("me/tuned"), expected)
        return
    with pytest.raises(JaxoffError, match="its base './model' cannot be opened"):
        jaxoff.load("me/tuned")
    assert_same_leaves(jaxoff.load(folder_of("llama"), adapter="me/tuned"), expected)


def check_the_line(base, out, family, tolerance=1e-4):
    model = run_line(peft_line(out, base)).eval()
    inputs = inputs_for(family)
    merged = jaxoff.load(out)
    assert_same_logits(merged, model, tolerance, **inputs)
    assert relative_error(jaxoff.apply(base, **inputs), jaxoff.apply(merged, **inputs)) > 0.05
    assert any(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize("place", ["dense", "packed", "inside"])
@pytest.mark.parametrize(
    "family",
    [
        case(family, in_ci=family == "qwen3_5")
        for family in (*FAMILIES, *WITHOUT_EXPERTS, *WITH_EXPERTS, *TOWERS)
        if family != "gemma2"  # Only its eager attention has the cap that the tiny model bends at.
    ],
)
def test_the_line_loads_in_every_family(tmp_path, folder_of, family, place):
    if family in TOWERS:
        base = jaxoff.load(save_multimodal(tmp_path / "source", family))
    else:
        base = jaxoff.load(folder_of(family))
    # Not every family has a packed form.
    format = {"gpt2": "gptq", "gpt_oss": "dense"}.get(family, "compressed-tensors")
    if place != "dense":
        base = rounded(base, bits=4, group_size=32, format=format)
    if place == "packed":
        base = jaxoff.load(jaxoff.export(base, tmp_path / "packed", format))
    check_the_line(base, save(base, tmp_path / "out"), family)


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        case({"bits": 4, "format": "gptq"}, 1e-4, in_ci=False),
        case({"bits": 3, "symmetric": False}, 1e-4, in_ci=False),
        case({"bits": 4, "rules": [("*.down_proj", {"bits": 8})]}, 1e-4, in_ci=False),
        case({"grid": "nf4", "rules": [("*.down_proj", "skip")]}, 3e-2, in_ci=False),
        # transformers computes these in bf16.
        case({"grid": "nvfp4"}, 3e-2, in_ci=False),
        case({"grid": "mxfp4"}, 3e-2, in_ci=False),
        case({"bits": 4, "embedding_bits": 8, "format": "dense"}, 1e-4, in_ci=False),
    ],
    ids=json.dumps,
)
def test_the_line_loads_on_every_format(tmp_path, llama, settings, tolerance, is_stored):
    base = rounded(llama, **settings)
    format = settings.get("format", "auto")
    if is_stored:
        base = jaxoff.load(jaxoff.export(base, tmp_path / "packed", format))
    check_the_line(base, save(base, tmp_path / "out", format), "llama", tolerance)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize(
    "settings",
    [{"grid": "nvfp4"}, {"grid": "fp8"}, {"bits": 4, "symmetric": False}],
    ids=json.dumps,
)
def test_the_line_loads_on_packed_experts(tmp_path, folder_of, settings, is_stored):
    base = rounded(jaxoff.load(folder_of("mixtral")), format="compressed-tensors", **settings)
    if is_stored:
        base = jaxoff.load(jaxoff.export(base, tmp_path / "packed", "compressed-tensors"))
    check_the_line(base, save(base, tmp_path / "out"), "mixtral")


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("quantization", [BLOCKS | {"weight_block_size": [32, 32]}, CHANNELS])
def test_the_line_loads_on_a_base_that_is_published_in_fp8(tmp_path, folder_of, quantization):
    base = jaxoff.load(as_fp8(folder_of("llama"), tmp_path, quantization)[0])
    check_the_line(base, save(base, tmp_path / "out"), "llama")


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [{"activation_bits": 8}, {"grid": "fp8"}, {"grid": "fp8", "activation_bits": 8}],
    ids=json.dumps,
)
def test_the_line_loads_on_a_base_for_servers(tmp_path, llama, settings):
    """A merged model no longer rounds its activations, and the packed one in PEFT does."""
    base = rounded(llama, format="compressed-tensors", **settings)
    base = jaxoff.load(jaxoff.export(base, tmp_path / "packed"))
    check_the_line(base, save(base, tmp_path / "out"), "llama", 3e-2)


@pytest.mark.parametrize("family", ["llama", case("t5", in_ci=False)])
def test_the_line_hands_over_the_stop_tokens_of_the_fine_tune(tmp_path, folder_of, family):
    base = jaxoff.load(folder_of(family))
    stops = list(range(VOCABULARY))
    settings = base.assets.generation_config | {"eos_token_id": stops}
    base.assets = base.assets.with_files({"generation_config.json": json.dumps(settings).encode()})
    out = save(base, tmp_path / "out")
    assert not (out / "base").exists()
    assert jaxoff.load(out).assets.generation_setting("eos_token_id") == stops
    written = run_line(peft_line(out, base)).generate(input_ids=torch.tensor([[5]]))
    assert written.shape == (1, 2)


@pytest.mark.slow
def test_finetune_prints_lines_that_load_its_adapter_on_a_packed_base(run, tmp_path, llama):
    base = jaxoff.export(rounded(llama, bits=4), tmp_path / "packed")
    np.save(tmp_path / "tokens.npy", TOKENS)
    flags = ("--data", tmp_path / "tokens.npy", "--steps", 2, "--lr", 0.01, "--validation", 0)
    code, printed, _ = run("finetune", base, tmp_path / "out", *flags)
    assert code == 0
    merged = run_line("model =" + printed.partition("load it")[2].splitlines()[0])
    assert_same_logits(merged, run_line(printed.partition("in PEFT")[2]))


def test_a_gguf_base_whose_tables_are_quantized_is_written_dense(tmp_path):
    quantized = rounded(model_of(), recipe="Q8_0", format="gguf")
    base = jaxoff.load(jaxoff.export(quantized, tmp_path / "base.gguf"))
    check_the_line(base, save(base, tmp_path / "out"), "llama")
