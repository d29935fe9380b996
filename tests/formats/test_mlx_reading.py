"""The folders and the adapters that mlx-lm writes."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxoff
from jaxoff import JaxoffError
from jaxoff.formats.loading import load_shapes
from jaxoff.models.params import grids_of
from tests.formats.mlx_runtime import (
    FAMILIES,
    IDS,
    assert_mlx_agrees,
    logits_of,
    mlx_lm,
    mx,
    save_for_mlx,
    save_with_towers,
)
from tests.tiny import (
    TOKENS,
    case,
    edit_json,
    relative_error,
    rounded,
    save_tiny,
    stock,
    torch_logits,
)

pytestmark = pytest.mark.filterwarnings("ignore:mlx-lm (ignores|always takes)")


def converted(source, folder):
    """By mlx-lm, which reads only the older spelling of a config, and so is given ours."""
    spelled = jaxoff.export(rounded(jaxoff.load(source), format="mlx"), folder.with_name("spelled"))
    dense = folder.with_name("dense")
    mlx_lm.convert(str(spelled), str(dense), dequantize=True)
    mlx_lm.convert(str(dense), str(folder), quantize=True, q_group_size=32)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), "llama", intermediate_size=64)


@pytest.fixture
def llama_in_mlx(llama, tmp_path):
    mlx_lm.convert(str(llama), str(tmp_path / "mlx"), quantize=True)
    return tmp_path / "mlx"


@pytest.mark.parametrize("family", [case(x, in_ci=x == "deepseek_v3") for x in FAMILIES])
def test_each_family_as_mlx_lm_converts_it(family, tmp_path):
    # mlx-lm gives some of Granite's layers groups of 64, whatever it is told.
    sizes = {"intermediate_size": 64} if family.startswith("granite") else {}
    folder = converted(save_for_mlx(tmp_path / "source", family, **sizes), tmp_path / "out")
    params = jaxoff.load(folder)
    assert grids_of(params)
    assert_mlx_agrees(params, folder)


@pytest.mark.parametrize(
    "options",
    [
        case({"quant_predicate": "mixed_3_6"}, in_ci=True),
        *(case({"q_mode": mode}, in_ci=mode == "mxfp8") for mode in ("mxfp4", "nvfp4", "mxfp8")),
    ],
)
def test_each_mode_is_read_and_written_again(llama, options, tmp_path):
    mlx_lm.convert(str(llama), str(tmp_path / "theirs"), quantize=True, **options)
    params = jaxoff.load(tmp_path / "theirs")
    assert len(grids_of(params)) == 16
    assert_mlx_agrees(params, tmp_path / "theirs")
    again = jaxoff.export(params, tmp_path / "again", "mlx")
    ours, theirs = (load_file(x / "model.safetensors") for x in (again, tmp_path / "theirs"))
    assert ours.keys() == theirs.keys()
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_nvfp4_with_a_scale_for_each_expert(tmp_path):
    source = save_for_mlx(tmp_path / "source", "mixtral")
    model, tokenizer, config = mlx_lm.load(str(source), return_config=True)
    model, config = mlx_lm.utils.quantize_model(model, config, 16, 4, "nvfp4", global_scale=True)
    up = model.layers[0].block_sparse_moe.switch_mlp.up_proj
    expected = mx.dequantize(
        up.weight[1], up.scales[1], mode="nvfp4", global_scale=up.global_scale[1], dtype=mx.float32
    )
    mlx_lm.utils.save(tmp_path / "out", source, model, tokenizer, config, donate_model=False)
    experts = jaxoff.load(tmp_path / "out")["model"]["layers"]["0"]["block_sparse_moe"]["experts"]
    assert relative_error(experts["1"]["w3"]["kernel"].dequantize().T, np.array(expected)) < 1e-6


@pytest.mark.parametrize("kind", [case(x, in_ci=False) for x in ("mistral3", "qwen3_5")])
def test_a_multimodal_model_is_read_as_its_language_model(kind, tmp_path):
    source = save_with_towers(tmp_path / "source", kind)
    config = json.loads((source / "config.json").read_text())
    edit_json(source / "config.json", text_config=config["text_config"] | _INTERVAL)
    mlx_lm.convert(str(source), str(tmp_path / "out"), quantize=True, q_group_size=32)
    params = jaxoff.load(tmp_path / "out")
    assert_mlx_agrees(params, tmp_path / "out")
    assert 0 < jaxoff.evaluate(params, TOKENS[:2], reference=jaxoff.load(source)).kl < 1


def test_evaluate_compares_mlx_lms_folder_with_its_source(llama, llama_in_mlx):
    import mlx.nn as nn

    exact, theirs = (
        nn.log_softmax(mlx_lm.load(str(x))[0](mx.array(TOKENS[:2]))[:, :-1])
        for x in (llama, llama_in_mlx)
    )
    expected = (exact.exp() * (exact - theirs)).sum(axis=-1).mean().item()
    found = jaxoff.evaluate(jaxoff.load(llama_in_mlx), TOKENS[:2], reference=jaxoff.load(llama))
    assert found.kl == pytest.approx(expected, rel=1e-3)


def test_a_folder_of_mlx_becomes_a_dense_one_for_transformers(llama_in_mlx, tmp_path):
    folder = jaxoff.export(jaxoff.load(llama_in_mlx), tmp_path / "dense", "dense")
    theirs = logits_of(mlx_lm.load(str(llama_in_mlx))[0])
    assert relative_error(torch_logits(stock(folder), input_ids=IDS), theirs) < 1e-4
    assert "quantization" not in (folder / "config.json").read_text()


_UP = "model.layers.0.mlp.up_proj"
_INTERVAL = {"full_attention_interval": 2}


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda tensors: tensors.pop(f"{_UP}.biases"), "in no mode of MLX"),
        (lambda tensors: tensors.pop(f"{_UP}.scales"), "up_proj"),
        (lambda tensors: tensors.pop(f"{_UP}.weight"), "up_proj"),
        (lambda x: x.update({f"{_UP}.biases": x[f"{_UP}.biases"][1:]}), "in no mode of MLX"),
        (lambda x: x.update({f"{_UP}.weight": x[f"{_UP}.weight"][:, 1:].copy()}), "in no mode"),
    ],
)
def test_a_damaged_layer_is_named(llama_in_mlx, damage, words):
    tensors = load_file(llama_in_mlx / "model.safetensors")
    damage(tensors)
    save_file(tensors, llama_in_mlx / "model.safetensors")
    with pytest.raises(JaxoffError, match=words):
        jaxoff.load(llama_in_mlx)


@pytest.mark.parametrize("key", ["rope_traditional", "quantize_activations", "model_file"])
def test_keys_that_change_what_mlx_lm_runs_are_refused(llama_in_mlx, key):
    edit_json(llama_in_mlx / "config.json", **{key: True})
    with pytest.raises(JaxoffError, match=f"MLX's {key}"):
        jaxoff.load(llama_in_mlx)


def train_adapter(base, folder, *flags):
    """By mlx-lm's own command."""
    data = folder.with_name("data")
    data.mkdir()
    rows = "".join(json.dumps({"text": f"Line {n} of the data."}) + "\n" for n in range(4))
    (data / "train.jsonl").write_text(rows)
    arguments = ["--model", base, "--data", data, "--adapter-path", folder, "--train", *flags]
    arguments += ["--iters", 3, "--batch-size", 2, "--num-layers", 1, "--learning-rate", 3e-3]
    command = [sys.executable, "-m", "mlx_lm", "lora", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize(
    ("kind", "is_quantized"),
    [
        case("lora", True, in_ci=True),
        *(case(kind, False, in_ci=False) for kind in ("lora", "dora", "full")),
    ],
)
def test_an_adapter_that_mlx_lm_trained(llama, llama_in_mlx, kind, is_quantized, tmp_path):
    base = llama_in_mlx if is_quantized else llama
    adapter = train_adapter(base, tmp_path / "adapters", "--fine-tune-type", kind)
    merged = jaxoff.load(adapter)
    assert_mlx_agrees(merged, base, adapter_path=str(adapter))
    assert relative_error(jaxoff.apply(merged, IDS), jaxoff.apply(jaxoff.load(base), IDS)) > 0.01
    assert load_shapes(adapter).nbytes == merged.nbytes


def random_adapter(base, folder, **settings):
    """On every module that mlx-lm adapts by default, unless `settings` has `keys`."""
    from mlx.utils import tree_flatten
    from mlx_lm.tuner.utils import linear_to_lora_layers

    settings = {"rank": 2, "scale": 3.0, "dropout": 0.0} | settings
    model, _ = mlx_lm.load(str(base))
    model.freeze()
    linear_to_lora_layers(model, 8, settings)
    mx.random.seed(0)
    factors = tree_flatten(model.trainable_parameters())
    tensors = {name: 0.1 * mx.random.normal(each.shape) for name, each in factors}
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), tensors)
    config = {"model": str(base), "num_layers": 8, "lora_parameters": settings}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(case(family, {}, in_ci=family == "gpt_oss") for family in FAMILIES),
        case("gpt_oss", {"keys": ["mlp.experts.up_proj"]}, in_ci=False),
        case("qwen3", {"keys": ["model.embed_tokens"]}, in_ci=False),
        case("llama", {"keys": ["model.embed_tokens", "lm_head"]}, in_ci=False),
    ],
)
def test_an_adapter_of_each_family_goes_on_the_hugging_face_base(family, settings, tmp_path):
    params = rounded(jaxoff.load(save_for_mlx(tmp_path / "source", family)), format="mlx")
    base = jaxoff.export(params, tmp_path / "mlx")
    adapter = random_adapter(base, tmp_path / "adapters", **settings)
    merged = jaxoff.load(jaxoff.export(params, tmp_path / "dense", "dense"), adapter=adapter)
    assert_mlx_agrees(merged, base, adapter_path=str(adapter))
    assert relative_error(jaxoff.apply(merged, IDS), jaxoff.apply(params, IDS)) > 0.01


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"rank": 4, "scale": 3.0}, "of rank 4"), ({"rank": 2, "alpha": 3}, "a rank and a scale")],
)
def test_an_adapter_whose_config_does_not_fit_is_refused(llama, settings, words, tmp_path):
    adapter = random_adapter(llama, tmp_path / "adapters")
    edit_json(adapter / "adapter_config.json", lora_parameters=settings)
    with pytest.raises(JaxoffError, match=words):
        jaxoff.load(adapter)
