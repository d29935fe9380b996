"""The format "auto" makes no model larger, and `max_size` bounds the files."""

import re
import warnings

import numpy as np
import pytest

import jaxoff
from jaxoff import Config, JaxoffError, JaxoffWarning
from tests.formats.test_multimodal import add_tensors, save_multimodal
from tests.tiny import (
    FAMILIES,
    TOKENS,
    WITH_EXPERTS,
    WITHOUT_EXPERTS,
    case,
    rounded,
    tiny_model,
    tiny_tokenizer,
)

GRIDS = [
    {},
    {"bits": 4},
    {"bits": 3, "symmetric": False},
    {"activation_bits": 8},
    {"bits": 4, "embedding_bits": 8},
    *({"grid": name} for name in ("fp8", "nvfp4", "mxfp4", "nf4", "iq4_nl")),
]


def in_bfloat16(folder, family):
    tiny_model(family).bfloat16().save_pretrained(folder)
    tiny_tokenizer(family).save_pretrained(folder)
    return folder


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    "family",
    [
        case(family, in_ci=family in ("gpt2", "t5"))
        for family in (*FAMILIES, *WITHOUT_EXPERTS, *WITH_EXPERTS)
    ],
)
def test_auto_plans_a_smaller_model_or_names_formats_that_give_one(tmp_path, family):
    source = in_bfloat16(tmp_path, family)
    params = jaxoff.load(source)
    for settings in GRIDS:
        sizes = []
        with warnings.catch_warnings(action="ignore"):
            try:
                sizes.append(jaxoff.plan(params, Config(method="rtn", **settings)).output_bytes)
            except JaxoffError as error:
                for name in set(re.findall(r"--format ([\w-]+)", str(error))) - {"dense"}:
                    sizes.append(planned_bytes(params, format=name, **settings))
        assert all(size < size_of(source) for size in sizes), settings


def planned_bytes(params, **settings):
    """0 for GGUF, which cannot hold the tiny tokenizer."""
    try:
        return jaxoff.plan(params, Config(method="rtn", **settings)).output_bytes
    except JaxoffError as error:
        assert settings["format"] == "gguf" and "tokenizer" in str(error)
        return 0


@pytest.mark.parametrize("size", [("--bits", 4), ("--max-size", "100kB")])
def test_the_command_refuses_granites_experts_before_the_work(run, tmp_path, folder_of, size):
    code, _, printed = run("quantize", folder_of("granitemoe"), tmp_path / "out", *size)
    assert code == 2
    assert "--format compressed-tensors or --format gguf" in " ".join(printed.split())
    assert "Calibration" not in printed
    assert not (tmp_path / "out").exists()


def test_a_result_that_auto_cannot_write_is_still_written_in_a_named_format(tmp_path):
    source = in_bfloat16(tmp_path / "source", "gpt2")
    with pytest.warns(JaxoffWarning, match="export will need a format"):
        result = rounded(jaxoff.load(source), bits=4)
    with pytest.raises(JaxoffError, match="use --format gptq"):
        jaxoff.export(result, tmp_path / "out")
    assert size_of(jaxoff.export(result, tmp_path / "out", "gptq")) < size_of(source)


def test_a_float32_gpt2_stays_dense_unless_it_came_packed(tmp_path, folder_of):
    result = rounded(jaxoff.load(folder_of("gpt2")), bits=4)
    dense = jaxoff.load(jaxoff.export(result, tmp_path / "dense"))
    assert dense.nbytes == jaxoff.load(folder_of("gpt2")).nbytes
    packed = jaxoff.load(jaxoff.export(result, tmp_path / "packed", "gptq"))
    with pytest.raises(JaxoffError, match="use --format gptq"):
        jaxoff.export(packed, tmp_path / "again")


@pytest.mark.parametrize(
    ("family", "format"),
    [("gpt2", "auto"), ("gpt2", "flax"), ("llama", "dense"), ("t5", "auto")],
)
def test_max_size_is_refused_where_no_width_makes_the_files_so_small(folder_of, family, format):
    params = jaxoff.load(folder_of(family))
    least = jaxoff.plan(params, Config(bits=2, method="rtn", format=format)).output_bytes
    with pytest.raises(JaxoffError, match="at any width in the format .* use --format"):
        rounded(params, max_size=least, format=format, data=TOKENS)


def least_size(params, **settings):
    with pytest.raises(JaxoffError) as refusal:
        jaxoff.plan(params, Config(max_size=1, method="rtn", **settings))
    return int(re.search(r"needs ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        case("llama", {"kv_cache_bits": 8, "symmetric": False}, in_ci=False),
        case("llama", {"format": "gptq"}, in_ci=False),
        case("llama", {"format": "dense"}, in_ci=False),
        case("t5", {}, in_ci=False),
        case("mixtral", {}, in_ci=False),
    ],
)
def test_the_least_size_that_is_taken_bounds_the_files(tmp_path, folder_of, family, settings):
    params = jaxoff.load(folder_of(family))
    data = {"input_ids": TOKENS, "labels": TOKENS} if family == "t5" else TOKENS
    size = least_size(params, data=data, **settings)
    result = rounded(params, max_size=size, data=data, **settings)
    out = jaxoff.export(result, tmp_path / "out", settings.get("format", "auto"))
    assert size_of(out) <= size


def test_the_headers_of_carried_tensors_count(tmp_path):
    source = save_multimodal(tmp_path / "source", "gemma3")
    small = {f"vision_tower.gain.{index}": np.ones(1, np.float32) for index in range(400)}
    add_tensors(source, small)
    params = jaxoff.load(source)
    narrowest = jaxoff.export(rounded(params, bits=2), tmp_path / "out")
    assert size_of(narrowest) <= least_size(params)


def test_an_export_in_a_format_that_passes_max_size_is_refused(tmp_path, llama):
    result = rounded(llama, bits=4, group_size=32)
    size = size_of(jaxoff.export(result, tmp_path / "gptq", "gptq"))
    result.report.settings["max_size"] = size - 1
    with pytest.raises(JaxoffError, match=f"takes {size:,} bytes in the format 'gptq'"):
        jaxoff.export(result, tmp_path / "out", "gptq")
    assert not list(tmp_path.glob("out/*"))
    result.report.settings["max_size"] = size
    assert size_of(jaxoff.export(result, tmp_path / "out", "gptq")) == size
