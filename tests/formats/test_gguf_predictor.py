"""The layer that predicts a further token, in GGUF files."""

import re
import subprocess

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxoff
from tests.formats.test_gguf import VOCABULARY, needs_llama_cpp, trained_tokenizer
from tests.formats.test_gguf_families import FAMILIES, convert_with_llama_cpp
from tests.tiny import case, edit_json, relative_error, rounded, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::jaxoff.JaxoffWarning")
PACKED = {"bits": 4, "format": "gguf"}
WITH_PREDICTOR = [
    case(family, in_ci=family == "qwen3_5_moe_text")
    for family in ("qwen3_5_moe_text", "qwen3_5_text", "glm4_moe")
]


def with_predictor(family, folder):
    """A checkpoint of two blocks. The predictor's block is the last one of another model."""
    settings = FAMILIES[family] | {"vocab_size": VOCABULARY}
    tiny_model(family, **settings).save_pretrained(folder)
    trained_tokenizer("gpt-2").save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    width = tensors["model.norm.weight"].size
    random = np.random.default_rng(0)
    if family == "glm4_moe":
        block = "model.layers.2."
        own = [block + name for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
        edit_json(folder / "config.json", num_nextn_predict_layers=1)
    else:
        block = "mtp.layers.0."
        own = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
        edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    shapes = {
        name.replace("model.layers.1.", block): tensor.shape
        for name, tensor in tensors.items()
        if name.startswith("model.layers.1.")
    }
    shapes |= {f"{name}.weight": (width,) if "norm" in name else (width, 2 * width) for name in own}
    added = {x: random.normal(0, 0.1, shape).astype(np.float32) for x, shape in shapes.items()}
    save_file(tensors | added, folder / "model.safetensors", {"format": "pt"})
    return folder


def predictor_in(file):
    tensors = gguf.GGUFReader(file).tensors
    return {each.name: each for each in tensors if each.name.startswith("blk.2.")}


def values_of(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type).squeeze()


@pytest.mark.slow
@pytest.mark.parametrize("family", WITH_PREDICTOR)
def test_it_has_the_tensors_of_llama_cpps_converter(tmp_path, monkeypatch, family):
    params = jaxoff.load(source := with_predictor(family, tmp_path / "source"))
    jaxoff.export(params, tmp_path / "ours.gguf")
    # The released gguf package knows these tensors only for some families.
    newer = [each for each in gguf.MODEL_TENSOR if each.name.startswith("NEXTN")]
    for name in (gguf.MODEL_ARCH.QWEN35, gguf.MODEL_ARCH.QWEN35MOE):
        monkeypatch.setitem(gguf.MODEL_TENSORS, name, gguf.MODEL_TENSORS[name] + newer)
    convert_with_llama_cpp(source, tmp_path / "theirs.gguf", monkeypatch, no_mtp=False)
    ours, theirs = (predictor_in(tmp_path / name) for name in ("mtp-ours.gguf", "theirs.gguf"))
    assert ours.keys() == theirs.keys() >= {"blk.2.nextn.eh_proj.weight"}
    for name, tensor in theirs.items():
        np.testing.assert_array_equal(values_of(ours[name]), values_of(tensor), name)
    assert not predictor_in(tmp_path / "ours.gguf")


def test_it_is_quantized_and_leaves_with_its_model(tmp_path):
    params = jaxoff.load(with_predictor("qwen3_5_moe_text", tmp_path / "source"))
    dense = predictor_in(jaxoff.export(params, tmp_path / "dense", "gguf") / "mtp-model.gguf")
    out = jaxoff.export(rounded(params, **PACKED), tmp_path / "out", "gguf")
    packed = predictor_in(out / "mtp-model.gguf")
    types = [packed[f"blk.2.{x}.weight"].tensor_type.name for x in ("ffn_up_exps", "attn_q")]
    assert types == ["Q5_0", "Q8_0"]  # its rows are too short for Q4_K
    for name, tensor in dense.items():
        assert relative_error(values_of(packed[name]), values_of(tensor)) < 0.08, name
    assert "--spec-type draft-mtp" in (out / "README.md").read_text()
    with pytest.raises(jaxoff.JaxoffError, match="only a layer that makes drafts"):
        jaxoff.load(out / "mtp-model.gguf")

    jaxoff.export(jaxoff.load(out), tmp_path / "dense", "gguf", overwrite=True)
    assert [path.name for path in (tmp_path / "dense").glob("*.gguf*")] == ["model.gguf"]


@pytest.mark.slow
@needs_llama_cpp
def test_llama_cpp_drafts_with_it(tmp_path):
    params = jaxoff.load(with_predictor("qwen3_5_moe_text", tmp_path / "source"))
    file = jaxoff.export(rounded(params, **PACKED), tmp_path / "my.gguf")
    command = ["llama-cli", "-m", file, "-p", "Hello", "-n", "8", "-st", "-t", "1", "-v"]
    command += ["--grammar", "root ::= [a-z]{200}"]  # the program fails on bytes that are no text
    command += ["--spec-type", "draft-mtp", "-md", tmp_path / "mtp-my.gguf"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
    assert re.search(r"#gen drafts = +[1-9]", done.stderr + done.stdout)


def test_one_that_lacks_a_tensor_is_left_out_with_a_warning(tmp_path):
    source = with_predictor("qwen3_5_text", tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    del tensors["mtp.fc.weight"]
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    with pytest.warns(jaxoff.JaxoffWarning, match=r"leaves out the layer .* no mtp\.fc\.weight"):
        jaxoff.export(jaxoff.load(source), tmp_path / "model.gguf")
    assert not list(tmp_path.glob("mtp-*"))
