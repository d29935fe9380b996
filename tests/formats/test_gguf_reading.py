"""`load` on GGUF: our exports, llama.cpp's files, and damaged ones."""

import json
import math
import shutil
import struct
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxoff
from jaxoff import JaxoffError
from jaxoff.cli.commands import app
from jaxoff.formats.exporting import export_bytes
from jaxoff.models.names import flatten
from jaxoff_torch import from_torch
from tests.formats import llama_cpp
from tests.formats.test_gguf import VOCABULARY, model_of, needs_llama_cpp, trained_tokenizer
from tests.tiny import TOKENS, assert_same_leaves, relative_error, rounded, tiny_model

FIRST_RELEASE = Path(__file__).parents[1] / "fixtures" / "export-v1"


@pytest.fixture(scope="module")
def source():
    return model_of()


@pytest.fixture(scope="module")
def file(source, tmp_path_factory):
    """Not quantized, and alone in its folder."""
    written = jaxoff.export(source, tmp_path_factory.mktemp("export"), "gguf") / "model.gguf"
    return written.rename(tmp_path_factory.mktemp("alone") / "tiny-F32.gguf")


def rewrite(file, path, changes=None, tensors=None):
    """By the gguf package. None removes a key or a tensor."""
    reader = gguf.GGUFReader(file)
    writer = gguf.GGUFWriter(path, "llama")
    entries = {
        key: each.contents() for key, each in reader.fields.items() if not key.startswith("GGUF.")
    }
    for key, value in (entries | (changes or {})).items():
        if value is None:
            continue
        kind = gguf.GGUFValueType.get_type(value)
        if type(value) is int:
            kind = gguf.GGUFValueType.UINT32 if 0 <= value < 2**32 else gguf.GGUFValueType.INT64
        writer.kv_data[0][key] = gguf.GGUFValue(value, kind)
    for name, values in (
        {each.name: each.data for each in reader.tensors} | (tensors or {})
    ).items():
        if values is not None:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_file_is_found_by_its_path_its_folder_or_its_start(source, file, tmp_path):
    blob = shutil.copy(file, tmp_path / "sha256-0123")
    (tmp_path / "adapter_config.json").write_text("{}")  # another model's
    for location in (file, file.parent, blob):
        assert_same_leaves(jaxoff.load(location), source)
    assert jaxoff.load(file).assets.name == "tiny-F32"
    (tmp_path / "adapter_config.json").unlink()
    for name in ("a.gguf", "b.gguf"):
        shutil.copy(file, tmp_path / name)
    with pytest.raises(JaxoffError, match="several GGUF models: a.gguf, b.gguf"):
        jaxoff.load(tmp_path)
    with pytest.raises(JaxoffError, match="There is no file"):
        jaxoff.load(str(tmp_path / "c.gguf"))


def test_a_file_on_the_hub_is_fetched_alone(source, file, tmp_path, monkeypatch):
    asked, snapshot = [], tmp_path / ("a" * 40)

    def download(repository, allow_patterns, **options):
        asked.extend(f"{repository}:{pattern}" for pattern in allow_patterns)
        (snapshot / "F32").mkdir(parents=True, exist_ok=True)
        if "F32/tiny.gguf" in allow_patterns:
            shutil.copy(file, snapshot / "F32" / "tiny.gguf")
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert_same_leaves(jaxoff.load("owner/tiny-GGUF/F32/tiny.gguf"), source)
    assert asked == ["owner/tiny-GGUF:README.md", "owner/tiny-GGUF:F32/tiny.gguf"]
    with pytest.raises(JaxoffError, match="has no file other.gguf"):
        jaxoff.load("owner/tiny-GGUF/other.gguf")


def test_an_export_of_the_first_release_opens_with_its_folder_or_without(tmp_path):
    alone = shutil.copy(FIRST_RELEASE / "gguf" / "model.gguf", tmp_path)
    for location, has_report in ((FIRST_RELEASE / "gguf", True), (alone, False)):
        params = jaxoff.load(location)
        logits = jaxoff.apply(params, params.tokenizer.encode("the Work"))
        assert relative_error(logits, np.load(FIRST_RELEASE / "gguf-logits.npy")) < 1e-4
        assert (params.report is not None) == has_report


def test_a_narrow_model_keeps_its_dtype_and_its_planned_size(tmp_path):
    model = tiny_model("gpt2", vocab_size=VOCABULARY).bfloat16()
    params = from_torch(model, trained_tokenizer("gpt-2"))
    file = jaxoff.export(params, tmp_path, "gguf") / "model.gguf"
    reader = gguf.GGUFReader(file)
    kinds = {each.name: each.tensor_type.name for each in reader.tensors}
    assert [
        kinds[f"{name}.weight"] for name in ("token_embd", "position_embd", "blk.0.ffn_up")
    ] == [
        "BF16",
        "F32",
        "BF16",
    ]
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_BF16
    assert 0 <= export_bytes(params, {}, "gguf") - file.stat().st_size < 2048
    again = flatten(jaxoff.load(tmp_path))
    for name, leaf in flatten(params).items():
        np.testing.assert_array_equal(np.float32(again[name]), np.float32(leaf))


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    "recipe",
    [
        "Q3_K_M",
        *(
            pytest.param(each, marks=pytest.mark.exhaustive)
            for each in ("IQ3_S", "IQ4_XS", "Q2_K", "Q5_K_M")
        ),
    ],
)
def test_a_split_file_of_llama_quantize_is_read_exactly(tmp_path, recipe):
    dense = model_of(
        "qwen3", hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=1
    )
    llama_cpp.run(
        "llama-quantize",
        jaxoff.export(dense, tmp_path / "dense", "gguf") / "model.gguf",
        whole := tmp_path / "whole.gguf",
        recipe,
        "1",
    )
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", "6", whole, tmp_path / "split")
    params = jaxoff.load(tmp_path / "split-00002-of-00003.gguf")
    theirs, block = (
        {each.name: each for each in gguf.GGUFReader(whole).tensors},
        params["model"]["layers"]["0"],
    )
    for name, leaf in (
        ("token_embd", params["model"]["embed_tokens"]["embedding"]),
        ("output", params["lm_head"]["kernel"].T),
        ("blk.0.attn_q", block["self_attn"]["q_proj"]["kernel"].T),
        ("blk.0.ffn_down", block["mlp"]["down_proj"]["kernel"].T),
    ):
        kind, data = theirs[f"{name}.weight"].tensor_type, theirs[f"{name}.weight"].data
        assert leaf.kind == kind.name.lower()
        np.testing.assert_allclose(
            jaxoff.dequantize(leaf), gguf.dequantize(data, kind), rtol=0, atol=1e-7
        )
    ours = gguf.GGUFReader(jaxoff.export(params, tmp_path / "again", "gguf") / "model.gguf").tensors
    assert {each.name: each.data.tobytes() for each in ours} == {
        name: each.data.tobytes() for name, each in theirs.items()
    }
    with pytest.raises(JaxoffError, match="one part of a split file"):
        jaxoff.load(shutil.copy(tmp_path / "split-00001-of-00003.gguf", tmp_path / "renamed.gguf"))
    (tmp_path / "split-00003-of-00003.gguf").unlink()
    with pytest.raises(JaxoffError, match="00003-of-00003.gguf cannot be read"):
        jaxoff.load(tmp_path / "split-00001-of-00003.gguf")


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_commands_work_on_a_file(source, file, tmp_path):
    reference, tokens = jaxoff.export(source, tmp_path / "source"), tmp_path / "tokens.npy"
    np.save(tokens, TOKENS)
    invoke("quantize", file, tmp_path / "q", "--method", "rtn", "--bits", "4", "--format", "gguf")
    quantized = (tmp_path / "q" / "model.gguf").rename(tmp_path / "q.gguf")
    assert "4 bits" in invoke("inspect", quantized)
    expected = jaxoff.generate(rounded(source, bits=4, format="gguf"), "the Work", max_new_tokens=4)
    assert invoke("generate", quantized, "the Work", "--max-new-tokens", "4") == f"{expected}\n"

    def kl_of(model):
        return json.loads(
            invoke("evaluate", model, "--data", tokens, "--reference", reference, "--json")
        )["kl"]

    invoke(
        "tune",
        quantized,
        tmp_path / "tuned",
        "--reference",
        reference,
        "--data",
        tokens,
        "--format",
        "gguf",
    )
    assert kl_of(file) < 1e-6 < kl_of(tmp_path / "tuned") < kl_of(quantized)
    with pytest.raises(JaxoffError, match="quantized already"):
        invoke("plan", quantized)


def test_templates_and_stop_tokens_come_back_and_no_template_runs_outside_the_sandbox(
    file, tmp_path
):
    key = "tokenizer.chat_template"
    changes = {
        key: "{{ bos_token }}{{ messages[0].content }}!",
        f"{key}s": ["escape", "../../evil"],
        f"{key}.escape": "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        f"{key}.../../evil": "a file outside the folder",
        "tokenizer.ggml.eot_token_id": 30,
    }
    params = jaxoff.load(rewrite(file, tmp_path / "chat.gguf", changes))
    chat, tokenizer = [{"role": "user", "content": "hi"}], params.tokenizer
    assert tokenizer.chat_template.keys() == {"default", "escape"}
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "<s>hi!"
    with pytest.raises(Exception, match="unsafe"):
        tokenizer.apply_chat_template(chat, tokenize=False, chat_template="escape")
    assert params.assets.generation_setting("eos_token_id") == [1, 30]


@pytest.mark.parametrize(
    "changes",
    [
        {"tokenizer.ggml.pre": "kimi-k2"},
        {"tokenizer.ggml.token_type": [1, 1]},
        {
            "tokenizer.ggml.model": "t5",
            "tokenizer.ggml.precompiled_charsmap": [1024, *[2**20] * 300],
        },
    ],
)
def test_a_model_whose_tokenizer_cannot_be_read_takes_token_ids(source, file, tmp_path, changes):
    with pytest.warns(jaxoff.JaxoffWarning, match="takes only token ids"):
        params = jaxoff.load(rewrite(file, tmp_path / "other.gguf", changes))
    assert params.tokenizer is None
    assert_same_leaves(params, source)


def assert_refused_in_little_memory(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(JaxoffError, match=message):
            jaxoff.load(path)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def header(*body, tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + b"".join(body)


def name(text):
    return struct.pack("<Q", len(text)) + text.encode()


def listing(text, shape, offset=0, kind=0):
    return name(text) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


HUGE, ROOM = 2**62, bytes(256)
DAMAGED = {
    "empty": (b"", "not a GGUF file"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    "big-endian": (header(version=3 << 24), "little-endian"),
    "tensors": (header(tensors=HUGE), "announces .* tensors"),
    "keys": (header(keys=HUGE), "announces .* keys"),
    "name": (header(struct.pack("<Q", HUGE), keys=1), "announces .* bytes of a name"),
    "string": (header(name("a"), struct.pack("<IQ", 8, HUGE), keys=1), "runs past the end"),
    "strings": (header(name("a"), struct.pack("<IIQ", 9, 8, HUGE), keys=1), "announces .* strings"),
    "numbers": (header(name("a"), struct.pack("<IIQ", 9, 6, HUGE), keys=1), "runs past the end"),
    "nesting": (
        header(name("a"), struct.pack("<I", 9), struct.pack("<IQ", 9, 1) * 9999, keys=1),
        "nested arrays",
    ),
    "escape codes": (header(name("\x1b[2J"), keys=1), r"the name '\\x1b"),
    "key twice": (header((name("a") + struct.pack("<II", 4, 1)) * 2, keys=2), "the key a twice"),
    "alignment": (
        header(name("general.alignment"), struct.pack("<II", 4, 0), keys=1),
        "no power of two",
    ),
    "rank": (header(name("a"), struct.pack("<I", 2**31), tensors=1), "announces .* axes"),
    "type": (header(listing("a", [32], kind=999), ROOM, tensors=1), "the type 999"),
    "size": (header(listing("a", [HUGE, HUGE]), ROOM, tensors=1), "a runs past the end"),
    "no size": (header(listing("a", [HUGE, 0]), ROOM, tensors=1), "has the shape"),
    "part of a block": (header(listing("a", [31], kind=2), ROOM, tensors=1), "Q4_0 cannot have"),
    "offset": (header(listing("a", [8], HUGE), ROOM, tensors=1), "a runs past the end"),
    "overlap": (
        header(listing("a", [16]), listing("b", [8], 32), ROOM, tensors=2),
        "a and b overlap",
    ),
    "tensor twice": (
        header(listing("a", [8]), listing("a", [8], 32), ROOM, tensors=2),
        "a is listed twice",
    ),
}


@pytest.mark.parametrize("fault", DAMAGED)
def test_a_damaged_header_is_refused(tmp_path, fault):
    content, message = DAMAGED[fault]
    (tmp_path / "bad.gguf").write_bytes(content)
    assert_refused_in_little_memory(tmp_path / "bad.gguf", message)


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "its architecture is 'mamba'"),
        ({"llama.block_count": 2**31}, {}, "block_count is 2147483648"),
        ({"llama.block_count": 500}, {}, "cannot be so many blocks"),
        ({"llama.block_count": 1}, {}, "has the unexpected blk.1"),
        (
            {"llama.expert_count": 2**20, "llama.expert_used_count": 2},
            {},
            "so many blocks or experts",
        ),
        ({"llama.attention.key_length": 2**24}, {}, "heads have 16777216 channels"),
        ({"llama.attention.head_count": "4"}, {}, "expected an integer"),
        ({"llama.feed_forward_length": 2**24}, {}, "has the shape .* its header asks for"),
        ({"llama.attention.layer_norm_rms_epsilon": math.nan}, {}, "expected a positive number"),
        ({"llama.embedding_length": None}, {}, "embedding_length is missing"),
        ({"llama.rope.scaling.attn_factor": 2.0}, {}, "attention factor"),
        ({"tokenizer.ggml.tokens": ["a"]}, {}, "does not have the 512 tokens"),
        (
            {},
            {"blk.0.ffn_up.scale": np.ones(1, np.float32)},
            "has the unexpected blk.0.ffn_up.scale",
        ),
        ({}, {"output_norm.weight": None}, "lacks output_norm.weight"),
        ({}, {"output_norm.weight": np.ones(64, np.int32)}, "the type I32"),
        ({}, {"rope_freqs.weight": np.zeros(8, np.float32)}, "not 8 positive numbers"),
    ],
)
def test_a_header_that_does_not_describe_its_tensors_is_refused(
    file, tmp_path, changes, tensors, message
):
    assert_refused_in_little_memory(rewrite(file, tmp_path / "bad.gguf", changes, tensors), message)


def test_a_file_that_is_cut_anywhere_is_refused(file, tmp_path):
    content = file.read_bytes()
    for length in np.geomspace(5, len(content) - 1, 40).astype(int):
        (tmp_path / f"{length}.gguf").write_bytes(content[:length])
        with pytest.raises(JaxoffError, match="is cut off"):
            jaxoff.load(tmp_path / f"{length}.gguf")


def with_zeros(file, path, start, stop=1.0):
    """`start` and `stop` are shares of the file's size."""
    content = np.fromfile(file, np.uint8)
    content[int(start * content.size) : int(stop * content.size)] = 0
    content.tofile(path)
    return path


@pytest.mark.parametrize(("start", "stop"), [(0.5, 1.0), (0.99, 1.0), (0.4, 0.45)])
def test_zeros_that_a_broken_download_left_in_our_file_are_noticed(file, tmp_path, start, stop):
    with pytest.raises(JaxoffError, match="damaged, with zeros"):
        jaxoff.load(with_zeros(file, tmp_path / "broken.gguf", start, stop))


def test_half_a_file_of_zeros_is_noticed_whoever_wrote_it(tmp_path):
    earlier = FIRST_RELEASE / "gguf" / "model.gguf"
    with pytest.raises(JaxoffError, match="damaged, with zeros .*norm.weight"):
        jaxoff.load(with_zeros(earlier, tmp_path / "broken.gguf", 0.5))


def test_zeros_that_a_model_has_are_no_damage(tmp_path):
    model = tiny_model("llama", vocab_size=VOCABULARY)
    for weight in model.model.layers[1].parameters():
        weight.data.zero_()
    params = from_torch(model, trained_tokenizer("gpt-2"))
    assert_same_leaves(jaxoff.load(jaxoff.export(params, tmp_path, "gguf")), params)


def test_a_file_that_another_program_made_from_ours_may_have_new_zeros(file, tmp_path):
    """Such a program keeps our keys, and weights that were tiny may now be zeros."""
    narrow = {"output.weight": np.zeros((VOCABULARY, 64), np.float16)}
    params = jaxoff.load(rewrite(file, tmp_path / "narrow.gguf", tensors=narrow))
    assert not params["lm_head"]["kernel"].any()
