import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers.convert_slow_tokenizer import TikTokenConverter

import jaxoff
from jaxoff.formats.gguf.splitting import DIGITS, SPLITTINGS, WORDS
from jaxoff.models.names import flatten, is_kernel_name
from jaxoff_torch import from_torch
from tests.models.test_other_classes import add_pooling
from tests.tiny import (
    SQUARE,
    assert_same_logits,
    case,
    edit_json,
    relative_error,
    rounded,
    tiny_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:GGUF stores layers")
TEXT = "It's 12345 km to the Licensor's naïve   Work,\n\nshall we?"
# It has several kinds of spaces, a special token, and scripts with cases and with combining marks.
MIXED = f"{TEXT} World'S camelCase a/b\t3.14 \r\n</s> ПриВет ज्वार 日本の😀 $x=1;</s>then"
VOCABULARY = 512
LICENCE = Path(__file__).parents[2] / "LICENSE"
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-debug"), reason="llama.cpp is not installed"
)


def trained_unigram():
    """As T5's, by SentencePiece itself."""
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "vocab_size": 400,
            "pad_id": 0,
            "eos_id": 1,
            "unk_id": 2,
            "bos_id": -1,
            "minloglevel": 2,
        }
        sentencepiece.SentencePieceTrainer.train(
            input=LICENCE, model_prefix=f"{folder}/spiece", num_threads=1, **options
        )
        return transformers.T5Tokenizer.from_pretrained(folder, extra_ids=4)


def trained_tokenizer(kind):
    """With the splitting of transformers' own tokenizers."""
    if kind == "unigram":
        return trained_unigram()
    tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    special, plain_bytes = (
        ["<unk>", "</s>", "<s>"],
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    )
    if kind == "sentencepiece":
        tokenizer, alphabet = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>")), []
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 2)]
        )
        special += [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.pre_tokenizer = {
            "gpt-2": pre_tokenizers.ByteLevel(add_prefix_space=False),
            "qwen2": transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer,
            "llama-bpe": pre_tokenizers.Sequence(
                [pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated"), plain_bytes]
            ),
        }[kind]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 7,
        special_tokens=special,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(LICENCE.read_text().splitlines(), trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


def splitting_tokenizer(name):
    """It splits as llama.cpp does by this name, or is SentencePiece as Gemma has it.

    The merges are trained on unsplit text, so that any cut in the wrong place shows.
    """
    if name == "sentencepiece":
        tokenizer = trained_tokenizer(name)
        gemma = transformers.GemmaTokenizer().backend_tokenizer
        tokenizer.backend_tokenizer.normalizer = gemma.normalizer
        tokenizer.backend_tokenizer.pre_tokenizer = gemma.pre_tokenizer
        return tokenizer
    splitting = next(each for each in SPLITTINGS if name in each.names)
    plain_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = trained_tokenizer("gpt-2")
    tokenizer.backend_tokenizer.pre_tokenizer = plain_bytes
    tokenizer = tokenizer.train_new_from_iterator([MIXED], VOCABULARY, show_progress=False)
    named = {
        WORDS: pre_tokenizers.ByteLevel(add_prefix_space=False),
        DIGITS: pre_tokenizers.Digits(individual_digits=True),
    }
    steps = [
        named.get(step) or pre_tokenizers.Split(Regex(step), "isolated") for step in splitting.steps
    ]
    if WORDS not in splitting.steps:
        steps.append(plain_bytes)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.backend_tokenizer.model.ignore_merges = splitting.ignores_merges
    return tokenizer


def model_of(family="llama", tokenizer="gpt-2", **overrides):
    return from_torch(
        tiny_model(family, vocab_size=VOCABULARY, **overrides), trained_tokenizer(tokenizer)
    )


def test_each_grid_is_written_exactly(tmp_path):
    schemes = [
        ("gate", 2, False, 32, "Q4_0"),
        ("up", 4, True, "channel", "Q4_0"),
        ("down", 4, False, 32, "Q5_0"),
        ("gate", 5, True, 32, "Q5_0"),
        ("up", 7, False, 32, "Q8_0"),
        ("down", 8, True, "auto", "Q8_0"),
    ]
    rules = []
    expected = {"token_embd.weight": ("model.embed_tokens.embedding", "Q5_0")}
    for index, (part, bits, symmetric, group_size, kind) in enumerate(schemes):
        block = index // 3
        layer = f"model.layers.{block}.mlp.{part}_proj"
        rules.append((layer, {"bits": bits, "symmetric": symmetric, "group_size": group_size}))
        expected[f"blk.{block}.ffn_{part}.weight"] = (f"{layer}.kernel", kind)
    # A table may have any of GGUF's types too.
    rules += [("lm_head.kernel", {"grid": "q4_1"}), ("*", "skip")]
    expected["output.weight"] = ("lm_head.kernel", "Q4_1")
    with pytest.warns(jaxoff.JaxoffWarning, match="GGUF stores layers of 2 bits"):
        params = rounded(model_of(), rules=rules, embedding_bits=5, format="gguf")
    file = jaxoff.export(params, tmp_path, "gguf") / "model.gguf"
    tensors = {each.name: each for each in gguf.GGUFReader(file).tensors}
    for name, (leaf, kind) in expected.items():
        weights = flatten(params)[leaf].dequantize()
        if is_kernel_name(leaf):
            weights = weights.T
        assert tensors[name].tensor_type.name == kind
        written = gguf.dequantize(tensors[name].data, tensors[name].tensor_type)
        np.testing.assert_array_equal(written, weights)
    assert (tmp_path / "Modelfile").read_text().startswith("FROM ./model.gguf\n")


def test_an_earlier_export_converts_and_transformers_reads_it(tmp_path):
    source = from_torch(
        tiny_model("llama", vocab_size=VOCABULARY, intermediate_size=128).bfloat16(),
        trained_tokenizer("gpt-2"),
    )
    earlier = jaxoff.load(
        jaxoff.export(rounded(source, bits=3, group_size=64, symmetric=False), tmp_path / "earlier")
    )
    folder = jaxoff.export(earlier, tmp_path / "gguf", "gguf")
    assert_same_logits(
        earlier,
        transformers.AutoModelForCausalLM.from_pretrained(
            folder, gguf_file="model.gguf", dtype="float32"
        ),
    )


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "tokenizer", "overrides"),
    [
        (
            "llama",
            "llama-bpe",
            {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5} | LLAMA3},
        ),
        case(
            "llama",
            "gpt-2",
            {
                "attention_bias": True,
                "mlp_bias": True,
                "rope_parameters": {"rope_type": "linear", "factor": 2.0},
            },
            in_ci=False,
        ),
        case("mistral", "sentencepiece", {"head_dim": 32}, in_ci=False),
        case(
            "qwen2",
            "qwen2",
            {
                "rope_parameters": {
                    "rope_type": "yarn",
                    "factor": 4.0,
                    "original_max_position_embeddings": 16,
                }
            },
            in_ci=False,
        ),
        case("qwen3", "qwen2", {"head_dim": 32, "tie_word_embeddings": True}, in_ci=False),
    ],
)
def test_llama_cpp_gives_the_same_tokens_and_logits(tmp_path, family, tokenizer, overrides):
    params = rounded(
        model_of(family, tokenizer, **overrides), bits=4, embedding_bits=8, format="gguf"
    )
    file = jaxoff.export(params, tmp_path / "out", "gguf") / "model.gguf"
    command = [
        "llama-debug",
        "-m",
        file,
        "-p",
        TEXT,
        "-t",
        "1",
        "--save-logits",
        "--logits-output-dir",
        tmp_path,
    ]
    subprocess.run(command, check=True, capture_output=True)
    ids = np.fromfile(tmp_path / "llamacpp-model-tokens.bin", np.int32)
    assert ids.tolist() == params.tokenizer.encode(TEXT)
    # It rounds each layer's inputs to 8 bits.
    assert (
        relative_error(
            np.fromfile(tmp_path / "llamacpp-model.bin", np.float32), jaxoff.apply(params, ids)[-1]
        )
        < 0.04
    )


@pytest.mark.parametrize(
    ("settings", "overrides", "message"),
    [
        ({"group_size": 16}, {}, "multiple of 32"),
        ({"symmetric": False}, {}, "asymmetric 8-bit"),
        ({}, {"hidden_act": "gelu"}, "another activation"),
        ({}, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE scaling"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused_before_the_work(settings, overrides, message):
    events = []
    with pytest.raises(jaxoff.JaxoffError, match=message):
        rounded(model_of(**overrides), format="gguf", on_event=events.append, **settings)
    assert [event for event in events if not str(event).startswith("Device: ")] == []


def test_other_tokenizers_are_refused(folder_of):
    with pytest.raises(jaxoff.JaxoffError, match="needs a BPE tokenizer"):
        rounded(jaxoff.load(folder_of("llama")), format="gguf")


def test_tokens_that_only_the_tokenizers_config_has_and_the_planned_size(tmp_path):
    source = jaxoff.export(model_of(), tmp_path / "source")
    edit_json(
        source / "tokenizer_config.json",
        added_tokens_decoder={"505": {"content": "<think>", "special": False}},
    )
    cfg = jaxoff.Config(bits=4, method="rtn", format="gguf")
    file = (
        jaxoff.export(jaxoff.quantize(jaxoff.load(source), cfg), tmp_path / "out", "gguf")
        / "model.gguf"
    )
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.tokens"].contents(505) == "<think>"
    assert jaxoff.plan(source, cfg).output_bytes == pytest.approx(file.stat().st_size, abs=4096)


def as_gguf(params, folder):
    return jaxoff.export(rounded(params, format="gguf"), folder, "gguf") / "model.gguf"


def appending_eos(tokenizer):
    template = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", 1)]
    )
    tokenizer.backend_tokenizer.post_processor = template
    return tokenizer


def test_the_special_tokens_and_templates_are_those_of_llama_cpps_converter(tmp_path):
    tokenizer = trained_tokenizer("sentencepiece")
    tokenizer.add_special_tokens(
        {"pad_token": "<pad>", "mask_token": "<mask>", "sep_token": "<sep>"}
    )
    tokenizer.add_tokens(["<|turn|>", "▁▁▁▁▁▁▁▁▁▁▁▁▁x"])
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    source = jaxoff.export(
        from_torch(tiny_model("llama", vocab_size=VOCABULARY), tokenizer), tmp_path / "source"
    )
    edit_json(source / "generation_config.json", temperature=0.5, top_k=7, eos_token_id=[1, 30, 31])
    fields = gguf.GGUFReader(as_gguf(jaxoff.load(source), tmp_path / "out")).fields
    ours = {key: field.contents() for key, field in fields.items()}

    converters = gguf.GGUFWriter(None, "llama")
    gguf.SpecialVocab(source).add_to_gguf(converters)
    expected = {key: each.value for key, each in converters.kv_data[0].items()}
    assert len(expected) > 10
    assert {key: ours.get(key) for key in expected} == expected
    assert (ours["tokenizer.ggml.eot_token_id"], ours["tokenizer.ggml.eom_token_id"]) == (30, 31)
    assert (ours["general.sampling.temp"], ours["general.sampling.top_k"]) == (0.5, 7)
    added = zip(
        ours["tokenizer.ggml.tokens"][508:510],
        ours["tokenizer.ggml.token_type"][508:510],
        strict=True,
    )
    assert list(added) == [
        ("<|turn|>", gguf.TokenType.CONTROL),
        (" " * 13 + "x", gguf.TokenType.USER_DEFINED),
    ]
    assert "library_name: gguf" in (tmp_path / "out" / "README.md").read_text()

    edit_json(source / "generation_config.json", eos_token_id=[1, 30, 31, 32])
    with pytest.warns(jaxoff.JaxoffWarning, match="will run past"):
        jaxoff.plan(source, jaxoff.Config(format="gguf"))


@pytest.mark.slow
@needs_llama_cpp
def test_llama_cpp_generates_beside_an_appended_eos_and_stops_at_each_stop_token(tmp_path):
    tokenizer = appending_eos(trained_tokenizer("gpt-2"))

    prompt = tokenizer.encode(TEXT)[:-1]

    def model_with(stops):
        return from_torch(tiny_model("llama", vocab_size=VOCABULARY, eos_token_id=stops), tokenizer)

    def tokens_after_prompt(stops):
        """From its session file, since what it prints is sometimes lost as it ends."""
        file = as_gguf(model_with(stops), folder := tmp_path / str(len(stops)))
        options = [
            "-n",
            "4",
            "--temp",
            "0",
            "-t",
            "1",
            "--prompt-cache",
            folder / "session",
            "--prompt-cache-all",
        ]
        subprocess.run(
            ["llama-completion", "-m", file, "-p", TEXT, *options], check=True, capture_output=True
        )
        _, _, count, *words = np.fromfile(folder / "session", np.int32, 100).tolist()
        assert words[: len(prompt)] == prompt
        return words[len(prompt) : count]

    first, second, _ = tokens_after_prompt([1])  # the last token is never read
    assert first != second
    assert tokens_after_prompt([1, second]) == [first]
    assert tokens_after_prompt([1, 9, first]) == []


@pytest.mark.parametrize(
    "pooling", [case(name, in_ci=name == "lasttoken") for name in ("lasttoken", "mean", "cls")]
)
def test_an_embedding_model_that_is_read_from_its_file_keeps_its_pooling(tmp_path, pooling):
    from sentence_transformers import SentenceTransformer

    source = tmp_path / "source"
    tiny_model("qwen3", vocab_size=VOCABULARY).model.save_pretrained(source)
    tokenizer = trained_tokenizer("qwen2")
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(source)
    add_pooling(source)
    settings = {"word_embedding_dimension": 64, "pooling_mode": pooling}
    (source / "1_Pooling" / "config.json").write_text(json.dumps(settings))
    model = source
    for name in ("first.gguf", "second.gguf", "dense"):
        model = jaxoff.export(jaxoff.load(model), tmp_path / name)
    actual = SentenceTransformer(str(model), device="cpu").encode("the Work")
    expected = SentenceTransformer(str(source), device="cpu").encode("the Work")
    assert relative_error(actual, expected) < 1e-5


def test_a_chat_template_may_raise_anything(tmp_path):
    tokenizer = trained_tokenizer("gpt-2")
    tokenizer.chat_template = "{{ 1 // (messages | length > 9) }}"
    params = from_torch(tiny_model("llama", vocab_size=VOCABULARY), tokenizer)
    with pytest.warns(jaxoff.JaxoffWarning, match="a Modelfile cannot hold the chat template"):
        jaxoff.export(params, tmp_path, "gguf")
    with pytest.raises(jaxoff.JaxoffError, match="chat template refuses: integer division"):
        jaxoff.generate(params, [{"role": "user", "content": "Hello"}])


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("is_causal", [True, False])
def test_llama_cpp_gives_an_embedding_models_vector(tmp_path, is_causal):
    model = tiny_model("qwen3", vocab_size=VOCABULARY, is_causal=is_causal).model
    model.save_pretrained(source := tmp_path / "source")
    appending_eos(tokenizer := trained_tokenizer("qwen2")).save_pretrained(source)
    add_pooling(source)
    command = [
        "llama-debug",
        "-m",
        as_gguf(jaxoff.load(source), tmp_path / "out"),
        "-p",
        "the Work",
        "-t",
        "1",
    ]
    subprocess.run(
        [*command, "--embedding", "--save-logits", "--logits-output-dir", tmp_path],
        check=True,
        capture_output=True,
    )
    expected = model(torch.tensor([tokenizer.encode("the Work")]))[0][0, -1].detach().numpy()
    vector = np.fromfile(tmp_path / "llamacpp-model-embeddings.bin", np.float32)
    assert relative_error(vector, expected / np.linalg.norm(expected)) < 0.05


@pytest.mark.parametrize(
    ("settings", "name"), [({"recipe": "Q5_K_S"}, "Q5_K_S"), ({"bits": 5}, "Q5_0")]
)
def test_the_file_type_is_the_recipes_or_the_commonest(tmp_path, settings, name):
    file = (
        jaxoff.export(rounded(model_of(**SQUARE), format="gguf", **settings), tmp_path, "gguf")
        / "model.gguf"
    )
    assert (
        gguf.GGUFReader(file).fields["general.file_type"].contents()
        == gguf.LlamaFileType[f"MOSTLY_{name}"]
    )
