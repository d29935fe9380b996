import errno
import json
import shutil
from itertools import product
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers

import jaxoff
from jaxoff.formats import exporting
from jaxoff.models.params import grids_of
from tests.tiny import (
    FAMILIES,
    TOKENS,
    assert_same_leaves,
    assert_same_logits,
    auto_class,
    case,
    quantized,
    relative_error,
    rounded,
    tiny_model,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
MIXED = [("*.0.*o*", {"bits": 8, "group_size": "channel", "symmetric": False}), ("*.1.*o*", "skip")]
# One model packs codes and zero points of each width. Its down_proj keeps 4 bits.
EVERY_WIDTH = [
    (f"*.{layer}_proj", {"bits": bits})
    for layer, bits in {"q": 2, "k": 3, "v": 5, "o": 6, "gate": 7, "up": 8}.items()
]
T5_MIXED = [("*.0.*.wo", {"bits": 8, "symmetric": False}), ("*.1.*.o", "skip")]


def every_scheme(widths, other_family, in_ci):
    cases = product(widths, [True, False], ["llama", other_family])
    return pytest.mark.parametrize(
        ("bits", "symmetric", "family"), [case(*each, in_ci=each in in_ci) for each in cases]
    )


def export_and_check_reload(params, folder, format, **options):
    jaxoff.export(params, folder, format, **options)
    reloaded = jaxoff.load(folder)
    assert_same_leaves(jaxoff.dequantize(reloaded), jaxoff.dequantize(params))
    assert reloaded.report == params.report
    return reloaded


def stock_model(folder, family, **options):
    model, problems = auto_class(family).from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(problems.values())
    # First, since a forward pass would unpack it.
    model.generate(torch.tensor(TOKENS[:1]), max_new_tokens=1)
    return model


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        case(family, dtype, in_ci=(dtype is torch.bfloat16) == (family == "llama"))
        for family, dtype in product(FAMILIES, [torch.float32, torch.bfloat16])
    ],
)
def test_dense(tmp_path, family, dtype):
    tiny_model(family).to(dtype).save_pretrained(tmp_path / "source")
    params = rounded(jaxoff.load(tmp_path / "source"), bits=4)
    export_and_check_reload(params, tmp_path / "out", "dense")
    assert_same_logits(params, stock_model(tmp_path / "out", family, dtype=torch.float32))
    assert stock_model(tmp_path / "out", family).dtype == dtype


@every_scheme(range(2, 9), "t5", in_ci=list(product([4], [True, False], ["llama", "t5"])))
def test_compressed_tensors(tmp_path, folder_of, family, bits, symmetric):
    params = rounded(jaxoff.load(folder_of(family)), bits=bits, symmetric=symmetric)
    assert_same_leaves(export_and_check_reload(params, tmp_path, "auto"), params)
    assert_same_logits(params, stock_model(tmp_path, family))


@pytest.mark.filterwarnings("ignore:The rules give")
@pytest.mark.parametrize(
    ("family", "rules", "symmetric"),
    [
        ("llama", EVERY_WIDTH, False),
        ("llama", MIXED, True),
        case("llama", MIXED, False, in_ci=False),
        case("llama", [("*.down_proj", {"bits": 3})], True, in_ci=False),
        case("llama", [("*.down_proj", {"bits": 3})], False, in_ci=False),
        case("llama", [("*.down_proj", {"bits": 6})], True, in_ci=False),
        case("llama", [("*.down_proj", {"bits": 6})], False, in_ci=False),
        case("t5", T5_MIXED, True, in_ci=False),
        ("t5", T5_MIXED, False),
        ("t5", [("*.q", {"bits": 8}), ("*.wo", {"bits": 3})], True),
        case("t5", [("*.q", {"bits": 8}), ("*.wo", {"bits": 3})], False, in_ci=False),
    ],
)
def test_compressed_tensors_with_rules_in_shards(tmp_path, folder_of, family, rules, symmetric):
    params = rounded(jaxoff.load(folder_of(family)), bits=4, rules=rules, symmetric=symmetric)
    assert_same_leaves(
        export_and_check_reload(params, tmp_path, "compressed-tensors", shard_bytes=20_000), params
    )
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_logits(params, stock_model(tmp_path, family))


def read_by_auto_round(folder):
    # Its CPU kernel applies the stored zero points, but is offered only to configs that say "sym".
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"sym": false', '"sym": true'))
    options = {"quantization_config": transformers.AutoRoundConfig(), "device_map": "cpu"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


# The next test has 2 bits.
@every_scheme(
    [2, 3, 4, 8], "gpt2", in_ci=[(3, False, "llama"), (4, True, "gpt2"), (8, True, "llama")]
)
def test_gptq(tmp_path, folder_of, family, bits, symmetric):
    params = rounded(jaxoff.load(folder_of(family)), bits=bits, symmetric=symmetric, format="gptq")
    export_and_check_reload(params, tmp_path, "gptq")
    model = read_by_auto_round(tmp_path)
    assert_same_logits(params, model, tolerance=1e-2)


def test_gptq_holds_a_zero_point_of_0_exactly(tmp_path):
    source = tiny_model("llama")
    source.model.layers[0].mlp.up_proj.weight.data[:40].abs_()
    source.save_pretrained(tmp_path / "source")
    params = rounded(jaxoff.load(tmp_path / "source"), bits=2, symmetric=False, format="gptq")
    assert (params["model"]["layers"]["0"]["mlp"]["up_proj"]["kernel"].zero_points == 0).any()
    jaxoff.export(params, tmp_path / "out", "gptq")
    np.testing.assert_array_equal(
        *(jaxoff.apply(each, TOKENS[:2, :12]) for each in (params, jaxoff.load(tmp_path / "out")))
    )
    model = read_by_auto_round(tmp_path / "out")
    assert_same_logits(params, model, tolerance=1e-2)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gpt2", {"format": "compressed-tensors"}, "random weights"),
        ("t5", {"format": "gptq"}, "this is a t5 model"),
        (
            "t5",
            {"format": "compressed-tensors", "bits": 4, "rules": [("*.wo", {"group_size": 16})]},
            "group sizes",
        ),
        ("llama", {"format": "gptq", "bits": 5}, "5 bits"),
        ("llama", {"format": "gptq", "rules": [("*.down_proj", "skip")]}, "one scheme"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_before_the_work_and_at_export(
    tmp_path, folder_of, family, settings, message
):
    params, events = jaxoff.load(folder_of(family)), []
    with pytest.raises(jaxoff.JaxoffError, match=message):
        quantized(params, **settings, on_event=events.append)
    with pytest.raises(jaxoff.JaxoffError, match=message):
        jaxoff.export(
            rounded(params, **settings | {"format": "dense"}), tmp_path / "out", settings["format"]
        )
    assert all(str(event).startswith("Device: ") for event in events)
    assert not (tmp_path / "out").exists()


def test_scales_that_float16_would_ruin_are_refused(tmp_path, llama):
    llama["model"]["layers"]["0"]["mlp"]["up_proj"]["kernel"] = np.full((64, 96), 1e-7, np.float32)
    with pytest.raises(jaxoff.JaxoffError, match="up_proj do not fit float16"):
        jaxoff.export(rounded(llama), tmp_path / "out", "gptq")


def test_assets_travel_and_the_data_does_not(tmp_path, folder_of):
    source = shutil.copytree(folder_of("llama"), tmp_path / "private" / "source")
    (source / "LICENSE.txt").write_text("terms")
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    (tmp_path / "secret.txt").write_text("a secret sentence. " * 20)
    params = rounded(jaxoff.load(source), data=tmp_path / "secret.txt", seq_len=24)
    out = jaxoff.export(params, tmp_path / "out")
    for name in ("LICENSE.txt", "generation_config.json", "chat_template.jinja", "tokenizer.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template
    assert "license: mit" in (out / "README.md").read_text()
    report = json.loads((out / "jaxoff.json").read_text())["report"]
    assert set(report["calibration"]) == {"samples", "tokens", "sha256"}
    assert len(report["blocks"]) == 2
    assert not any(
        word in path.read_bytes() for path in out.iterdir() for word in (b"secret", b"private")
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_overwrite_replaces_the_model_and_nothing_else(tmp_path, llama):
    jaxoff.export(llama, tmp_path, shard_bytes=20_000)
    (tmp_path / "notes.txt").write_text("mine")
    # Transformers would apply it to the new model.
    (tmp_path / "adapter_config.json").write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(jaxoff.JaxoffError, match="--overwrite"):
        jaxoff.export(rounded(llama), tmp_path)
    assert contents(tmp_path) == before
    with pytest.warns(jaxoff.JaxoffWarning, match="kept-1-adapter_config.json"):
        jaxoff.export(rounded(llama), tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert not (tmp_path / "adapter_config.json").exists()


def test_overwrite_keeps_files_that_only_share_a_name_with_a_models(tmp_path, llama):
    own = {"README.md": b"# My project", "config.json": b'{"rate": 0.1}', "vocab.json": b"{}"}
    for name, content in own.items():
        (tmp_path / name).write_bytes(content)
    with pytest.warns(jaxoff.JaxoffWarning, match="no part of a model"):
        jaxoff.export(llama, tmp_path, overwrite=True)
    jaxoff.export(rounded(llama), tmp_path, overwrite=True)
    assert {
        path.name.removeprefix("kept-1-"): path.read_bytes() for path in tmp_path.glob("kept-*")
    } == own
    assert_same_leaves(jaxoff.load(tmp_path), rounded(llama))


def test_the_source_is_never_overwritten(tmp_path, llama, folder_of):
    (tmp_path / "link").symlink_to(folder_of("llama"))
    with pytest.raises(jaxoff.JaxoffError, match="source"):
        jaxoff.export(rounded(llama), tmp_path / "link", overwrite=True)


def test_a_full_disk_leaves_no_new_folder_and_spares_the_old_one(tmp_path, llama, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(jaxoff.export(llama, tmp_path / "old"))
    monkeypatch.setattr(exporting, "write_card", full)
    for name in ("old", "new"):
        with pytest.raises(jaxoff.JaxoffError, match="No space left"):
            jaxoff.export(rounded(llama), tmp_path / name, overwrite=True)
    assert contents(tmp_path / "old") == before
    assert not (tmp_path / "new").exists()


def test_too_little_disk_is_seen_beforehand(tmp_path, llama, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(jaxoff.JaxoffError, match="1.0 kB free"):
        jaxoff.export(llama, tmp_path / "out")


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq"])
def test_exports_of_record_version_1_still_open(format):
    params = jaxoff.load(FIXTURES / "export-v1" / format)
    assert params.report.settings["bits"] == 3
    assert (
        relative_error(
            jaxoff.apply(params, [1, 2, 3]), np.load(FIXTURES / "export-v1" / "logits.npy")
        )
        < 1e-4
    )


def test_cast_codes_are_refused(tmp_path, llama):
    with pytest.raises(jaxoff.JaxoffError, match="dequantize it first"):
        jaxoff.export(jax.tree.map(lambda leaf: leaf.astype(np.float32), rounded(llama)), tmp_path)


def test_a_dequantized_model_forgets_its_quantization_config(tmp_path, llama):
    stale = llama.config | {"quantization_config": {"quant_method": "gptq"}}
    assert_same_logits(
        llama, stock_model(jaxoff.export(jaxoff.Params(llama, stale), tmp_path), "llama")
    )


def test_the_card_has_every_grid_also_where_two_have_as_many_layers(llama, tmp_path):
    params = rounded(llama, bits=4, rules=[("model.layers.0.*", {"bits": 8})])
    card = (jaxoff.export(params, tmp_path) / "README.md").read_text()
    counts = [int(row.split()[1]) for row in card.splitlines() if " layers | " in row]
    assert len(counts) == 2
    assert sum(counts) == len(grids_of(params))
