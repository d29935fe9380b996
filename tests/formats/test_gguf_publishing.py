"""Split files and importance matrices, beside those of llama.cpp's own tools."""

from functools import partial

import gguf
import numpy as np
import pytest

import jaxoff
from jaxoff import Config, JaxoffError
from jaxoff.core.recipes import GGUF_RECIPES
from jaxoff.formats.gguf.header import open_file
from tests.formats import llama_cpp
from tests.formats.ollama import needs_ollama
from tests.formats.test_gguf import TEXT, model_of, needs_llama_cpp
from tests.formats.test_gguf_families import FAMILIES
from tests.formats.test_gguf_in_ollama import error_in_ollama
from tests.jobs.test_recipes import WIDE
from tests.tiny import (
    TOKENS,
    assert_same_leaves,
    case,
    relative_error,
)

SPLIT_BYTES = 40_000
pytestmark = pytest.mark.filterwarnings("ignore::jaxoff.JaxoffWarning")


def tensors_in(path):
    return {name: each.data.tobytes() for name, each in open_file(path).tensors.items()}


@pytest.fixture(scope="module")
def packed():
    return jaxoff.quantize(model_of(), Config.from_recipe("Q8_0", method="rtn"))


def test_a_split_export_loads_and_is_replaced_whole(tmp_path, packed):
    whole = jaxoff.export(packed, tmp_path / "whole")
    out = jaxoff.export(packed, tmp_path / "out", split_size=SPLIT_BYTES)
    parts = sorted(out.glob("*.gguf"))
    assert len(parts) > 2 and max(part.stat().st_size for part in parts) <= SPLIT_BYTES
    assert f"llama-cli -m out/{parts[0].name}" in (out / "README.md").read_text()
    loaded = jaxoff.load(out)
    assert_same_leaves(loaded, jaxoff.load(whole))
    assert loaded.report is not None
    with pytest.raises(JaxoffError, match="part of the export"):
        jaxoff.export(packed, parts[1], overwrite=True)
    jaxoff.export(packed, out, overwrite=True)
    assert [path.name for path in out.glob("*.gguf")] == ["model.gguf"]


def test_only_a_folder_of_gguf_is_split(tmp_path, packed):
    with pytest.raises(JaxoffError, match="names one file"):
        jaxoff.export(packed, tmp_path / "out.gguf", split_size="1MB")
    with pytest.raises(JaxoffError, match="is for GGUF files"):
        jaxoff.export(packed, tmp_path / "out", "dense", split_size="1MB")


@needs_llama_cpp
@pytest.mark.parametrize("split_size", [SPLIT_BYTES, 1000])
def test_llama_cpp_runs_the_parts_and_joins_them_as_the_modelfile_says(
    tmp_path, monkeypatch, split_size
):
    source, cfg = model_of(), Config(method="rtn")
    whole, split = (
        jaxoff.quantize_ladder(source, tmp_path / name, cfg, recipes=["Q8_0"], split_size=size)
        for name, size in (("whole", None), ("split", split_size))
    )
    files = [each.folder / each.sizes[0].file for each in (whole, split)]
    expected, actual = (llama_cpp.tokens_and_last_logits(file, TEXT[:40])[1] for file in files)
    np.testing.assert_array_equal(actual, expected)
    _, joining, opening, *_ = (split.folder / "model-Q8_0.Modelfile").read_text().splitlines()
    monkeypatch.chdir(split.folder)
    llama_cpp.run(*joining.removeprefix("# ").split())
    assert tensors_in(split.folder / opening.removeprefix("FROM ")) == tensors_in(files[0])


@needs_llama_cpp
@pytest.mark.parametrize(
    "name",
    [case(name, in_ci=name in ("granitemoe", "gpt2")) for name in FAMILIES if "t5" not in name],
)
def test_the_importance_matrix_is_llama_imatrixs(tmp_path, name):
    source = model_of(name.partition(",")[0], **FAMILIES[name])
    plain = jaxoff.export(source, tmp_path / "plain.gguf")
    text = " ".join(TEXT.split()) * 8
    ids = llama_cpp.tokens(plain, text)
    samples = np.reshape(ids[: 4 * 32], (4, 32))
    if source.tokenizer.bos_token_id == ids[0]:
        samples[:, 0] = ids[0]  # llama.cpp starts each sample so
    options = "-c", "32", "-b", "32", "--chunks", "4", "--no-ppl", "-t", "1", "-fit", "off"
    exact = "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-escape"
    files = "-m", plain, "-f", tmp_path / "text.txt", "-o", tmp_path / "theirs.gguf"
    llama_cpp.run("llama-imatrix", *files, *options, *exact)
    cfg = Config(method="rtn", data=samples)
    jaxoff.quantize_ladder(source, tmp_path / "out", cfg, recipes=["Q8_0"])
    ours, theirs = (
        {each.name: each.data for each in gguf.GGUFReader(path).tensors}
        for path in (tmp_path / "out" / "imatrix.gguf", tmp_path / "theirs.gguf")
    )
    # It measures the routers too, which it never quantizes.
    assert ours.keys() == {name for name in theirs if "_gate_inp" not in name}
    for tensor, values in ours.items():
        if name == "qwen3_5_moe_text" and tensor.endswith("down_shexp.weight.in_sum2"):
            # Each token counts by the square of the shared expert's gate, which is about a half.
            assert 0.1 < (values / theirs[tensor]).min() < (values / theirs[tensor]).max() < 1
        else:
            assert relative_error(values.ravel(), theirs[tensor].ravel()) < 0.02, tensor


@needs_llama_cpp
@pytest.mark.slow
def test_llama_quantize_takes_the_matrix_and_its_files_load_packed(tmp_path):
    source = model_of(**WIDE)
    jaxoff.quantize_ladder(source, tmp_path, Config(method="rtn", data=TOKENS), recipes=["Q8_0"])
    plain = jaxoff.export(source, tmp_path / "plain.gguf")
    theirs = tmp_path / "theirs.gguf"
    llama_cpp.run(
        "llama-quantize", "--imatrix", tmp_path / "imatrix.gguf", plain, theirs, "IQ2_XXS"
    )
    kernel = jaxoff.load(theirs)["model"]["layers"]["0"]["mlp"]["up_proj"]["kernel"]
    (tensor,) = (x for x in gguf.GGUFReader(theirs).tensors if x.name == "blk.0.ffn_up.weight")
    assert kernel.kind == "iq2_xxs"
    np.testing.assert_array_equal(
        kernel.dequantize().T, gguf.dequantize(tensor.data, tensor.tensor_type)
    )


@needs_llama_cpp
@needs_ollama
@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [case(x, in_ci=x == "IQ2_M") for x in GGUF_RECIPES if x.startswith(("IQ1", "IQ2", "IQ3"))],
)
def test_llama_cpp_and_ollama_run_the_codebook_types(tmp_path, ollama, recipe):
    params = jaxoff.quantize(model_of(**WIDE), Config.from_recipe(recipe, method="rtn"))
    ours = partial(jaxoff.apply, jaxoff.dequantize(params))
    # Both round each layer's inputs to 8 bits.
    assert error_in_ollama(ollama, params, tmp_path, ours, TEXT[:40]) < 0.2
    ids, logits = llama_cpp.tokens_and_last_logits(tmp_path / "model.gguf", TEXT[:40])
    assert relative_error(logits, ours(ids[None])[0, -1]) < 0.08
