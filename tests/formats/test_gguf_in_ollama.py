"""Each family in Ollama: it gives transformers' tokens and logits, or we say that it does not."""

import itertools
import json
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from tokenizers import AddedToken, Tokenizer

import jaxoff
from jaxoff.formats.gguf.descriptions import description_of
from jaxoff.formats.gguf.ollama_engine import engine_obstacle
from jaxoff_torch import from_torch
from tests.formats import llama_cpp
from tests.formats.ollama import needs_ollama
from tests.formats.test_gguf import (
    LLAMA3,
    MIXED,
    VOCABULARY,
    appending_eos,
    splitting_tokenizer,
    trained_tokenizer,
)
from tests.formats.test_gguf_families import FAMILIES, PLAIN, YARN
from tests.formats.test_modelfile import real_template
from tests.models.test_other_classes import add_pooling
from tests.tiny import case, edit_json, rounded, tiny_model, torch_logits

pytestmark = [
    pytest.mark.slow,
    needs_ollama,
    pytest.mark.filterwarnings("ignore::jaxoff.JaxoffWarning"),
]
CONTEXT = 256
# Ollama caches keys and values in float16. Each fault below moves a log-probability by over 0.03.
TOLERANCE = 0.01
_NAMES = (f"model{number}" for number in itertools.count())
LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0}
WITHOUT_GAIN = YARN | {"attention_factor": 1.0}


def rope(parameters):
    return {"rope_parameters": parameters}


def gemma3(full, depth=6):
    local = {"rope_type": "default", "rope_theta": 50.0}
    ropes = rope({"sliding_attention": local, "full_attention": full})
    return ropes | {"num_hidden_layers": depth, "layer_types": None}


# Each has what it changes in the family's tiny model, and a part of the obstacle that we name.
VARIANTS = {
    "qwen3,linear": (rope(LINEAR), None),
    "qwen3,yarn": (rope(YARN), "attention factor"),
    "qwen3,yarn without gain": (rope(WITHOUT_GAIN), None),
    "qwen3,bidirectional": ({"is_causal": False}, "only to those before it"),
    "llama,bidirectional": ({"is_causal": False}, "only to those before it"),
    "qwen3_moe,yarn": (rope(YARN), "attention factor"),
    "qwen3_5_text,yarn": (rope(YARN), "attention factor"),
    "qwen3_5_text,yarn without gain": (rope(WITHOUT_GAIN), None),
    "ministral3,gain": (rope(YARN | {"llama_4_scaling_beta": 0.0, "beta_slow": 2.0}), None),
    "ministral3,other gain": (
        rope(YARN | {"llama_4_scaling_beta": 0.5, "attention_factor": 1.5}),
        "attention factor",
    ),
    "ministral3,llama3": (
        rope({"rope_type": "llama3", "rope_theta": 5e5, "llama_4_scaling_beta": 0.5} | LLAMA3),
        "lacks the RoPE scaling 'llama3'",
    ),
    "olmo3": ({}, "the last of each 4 blocks"),
    "olmo3,four": ({"num_hidden_layers": 4, "layer_types": None}, None),
    "gemma2,three": (
        {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]},
        "the last of each 2 blocks",
    ),
    "gemma3_text": ({}, "the last of each 6 blocks"),
    "gemma3_text,six": ({}, "attention factor"),
    "gemma3_text,linear": (gemma3(LINEAR), None),
    "gemma3_text,26": (gemma3(PLAIN, depth=26), "does not cap the logits"),
    "gemma3_text,34": (gemma3(PLAIN, depth=34), "with 34 blocks by 8"),
    "gemma3_text,34 stretched": (gemma3(LINEAR, depth=34), None),
    "deepseek_v3": ({}, "without regard to their groups"),
    "deepseek_v3,one group": ({"n_group": 1, "topk_group": 1}, None),
    "gpt_oss,linear": (rope(LINEAR), "for YaRN"),
    "t5": ({}, "T5's encoder"),
    "t5,gated": ({}, "T5's encoder"),
}
CASES = dict.fromkeys(FAMILIES, ({}, None)) | VARIANTS
IN_CI = (
    "llama",
    "qwen3",
    "qwen3,yarn",
    "ministral3",
    "gemma3_text,linear",
    "gemma4_text",
    "deepseek_v3,plain",
)


def torch_model(name, **changes):
    family = name.partition(",")[0]
    settings = FAMILIES.get(name, FAMILIES[family]) | CASES[name][0] | changes
    if family != "t5":
        settings["max_position_embeddings"] = CONTEXT
    model = tiny_model(family, vocab_size=VOCABULARY, **settings)
    model.set_attn_implementation("eager")  # The others leave out Gemma 2's cap.
    return model


def own_tokenizer(model):
    """Of the kind that the family's published models have, where Ollama knows no other."""
    if model.config.model_type == "t5":
        return trained_tokenizer("unigram")
    engine = description_of(from_torch(model).architecture).ollama_engine
    return splitting_tokenizer(engine.splitting if engine else "gpt-2")


def as_ollama_runs(name, params):
    """Its own engine lets each token see one token more than the window has."""
    window = params.config.get("sliding_window")
    if window and description_of(params.architecture).ollama_engine:
        return torch_model(name, sliding_window=window + 1)
    return torch_model(name)


def created(ollama, params, folder):
    """Without our Modelfile, whose stop strings would hide what the header does."""
    jaxoff.export(params, folder, "gguf")
    (folder / "Plain").write_text("FROM ./model.gguf\n")
    name = next(_NAMES)
    ollama.create(name, folder / "Plain")
    return name


def generate(ollama, name, text, **options):
    options = {"num_thread": 1, "num_ctx": CONTEXT, "num_predict": 1} | options
    fields = {"raw": True, "logprobs": True, "top_logprobs": 20, "options": options}
    return ollama.post("generate", model=name, prompt=text, **fields)


def error_in_ollama(ollama, params, folder, logits, text=MIXED):
    """The largest among the likeliest next tokens' log-probabilities, or inf for other tokens."""
    name = created(ollama, params, folder)
    # It reports nothing where it draws a part of a character.
    answers = (generate(ollama, name, text, temperature=2, seed=seed) for seed in range(1, 50))
    answer = next(each for each in answers if "logprobs" in each)
    ids = params.tokenizer.encode(text)
    if answer["prompt_eval_count"] != len(ids):
        return np.inf
    likeliest = [each["logprob"] for each in answer["logprobs"][0]["top_logprobs"]]
    expected = (
        torch.tensor(np.array(logits(np.array([ids]))[0, -1])).log_softmax(-1).topk(20).values
    )
    return np.abs(likeliest - expected.numpy()).max()


def assert_we_are_right(ollama, params, folder, model, obstacle, text=MIXED):
    """With an obstacle Ollama must really fail or differ, and without one it must agree."""
    try:
        error = error_in_ollama(
            ollama, params, folder, lambda ids: torch_logits(model, input_ids=ids), text
        )
    except AssertionError as failure:
        if not obstacle or "Ollama answered" not in str(failure):
            raise
        error = np.inf
    if obstacle is None:
        assert engine_obstacle(params) is None
        assert error < TOLERANCE
    else:
        assert obstacle in engine_obstacle(params)
        assert error > 3 * TOLERANCE
        assert (
            "Ollama" not in jaxoff.plan(params, jaxoff.Config(format="gguf", method="rtn")).runtimes
        )
        card = (folder / "README.md").read_text()
        assert f"Do not run this model in Ollama: {engine_obstacle(params)}" in card


@pytest.mark.parametrize("name", [case(name, in_ci=name in IN_CI) for name in CASES])
def test_each_family(ollama, tmp_path, name):
    model = torch_model(name)
    params = from_torch(model, own_tokenizer(model))
    assert_we_are_right(ollama, params, tmp_path, as_ollama_runs(name, params), CASES[name][1])


@pytest.mark.exhaustive
def test_gpt_oss_has_its_yarn_as_in_llama_cpp(ollama, tmp_path):
    model = torch_model("gpt_oss", **rope(YARN | {"truncate": False}))
    rounding_its_ramp = torch_model("gpt_oss", sliding_window=6, **rope(YARN | {"truncate": True}))
    params = from_torch(model, own_tokenizer(model))
    assert_we_are_right(ollama, params, tmp_path, rounding_its_ramp, None)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "splitting", "obstacle"),
    [
        *(("llama", each, None) for each in ("smollm", "llama-bpe", "dbrx", "qwen2")),
        ("llama", "deepseek-v3", None),
        ("llama", "sentencepiece", None),
        ("llama", "qwen35", "lacks the kind of tokenizer 'qwen35'"),
        ("qwen3", "gpt-2", "only the kind of tokenizer 'qwen2'"),
        ("qwen3", "sentencepiece", "only the kind of tokenizer 'qwen2'"),
        ("ministral3", "llama-bpe", "only the kind of tokenizer 'tekken'"),
        ("deepseek_v3", "qwen2", None),
        ("deepseek_v3,plain", "qwen2", "queries have no latent"),
    ],
)
def test_each_kind_of_tokenizer(ollama, tmp_path, name, splitting, obstacle):
    model = torch_model(name)
    params = from_torch(model, splitting_tokenizer(splitting))
    assert_we_are_right(ollama, params, tmp_path, model, obstacle)


@pytest.mark.exhaustive
def test_qwen3_5s_own_splitting_differs_only_at_combining_marks(ollama, tmp_path):
    model = torch_model("qwen3_5_text")
    params = from_torch(model, splitting_tokenizer("qwen35"))
    assert_we_are_right(ollama, params, tmp_path, model, None, text=MIXED.replace("ज्वार", ""))
    assert "combining marks" in (tmp_path / "README.md").read_text()
    answer = generate(ollama, created(ollama, params, tmp_path / "again"), MIXED)
    assert answer["prompt_eval_count"] != len(params.tokenizer.encode(MIXED))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "obstacle"), [("llama", None), ("gemma4_text", "only the kind of tokenizer")]
)
def test_sentencepiece_with_a_space_before_each_text(ollama, tmp_path, name, obstacle):
    params = from_torch(torch_model(name), trained_tokenizer("sentencepiece"))
    assert_we_are_right(ollama, params, tmp_path, as_ollama_runs(name, params), obstacle)


@pytest.mark.parametrize("name", ["gemma4_text", case("gemma3_text,linear", in_ci=False)])
def test_gemmas_runs_of_line_ends_stay_whole(ollama, tmp_path, name):
    """As in the published vocabularies, each run is both an added token and a merge."""
    definition = json.loads(splitting_tokenizer("sentencepiece").backend_tokenizer.to_str())
    vocabulary = definition["model"]["vocab"]
    for run in ("\n", "\n\n"):
        vocabulary[run] = len(vocabulary)
    definition["model"]["merges"].insert(0, ["\n", "\n"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(definition)), eos_token="</s>"
    )
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in ("\n", "\n\n")])
    params = from_torch(torch_model(name), tokenizer)
    model = as_ollama_runs(name, params)
    assert_we_are_right(ollama, params, tmp_path, model, None, text="the\n\nWork<unk>\n")


@pytest.mark.exhaustive
def test_an_added_token_that_holds_an_earlier_one(ollama, tmp_path):
    tokenizer = splitting_tokenizer("qwen2")
    tokenizer.add_tokens(["<x>", "<x><y>"])
    model = torch_model("qwen3")
    params = from_torch(model, tokenizer)
    assert_we_are_right(ollama, params, tmp_path, model, "'<x><y>' apart", text="a<x><y>")


@pytest.mark.exhaustive
def test_an_added_token_that_drops_the_spaces_after_it(ollama, tmp_path):
    tokenizer = splitting_tokenizer("qwen2")
    tokenizer.add_tokens(["<|endoftext|>", AddedToken("<x>", rstrip=True)])
    model = torch_model("qwen3")
    params = from_torch(model, tokenizer)
    assert_we_are_right(ollama, params, tmp_path, model, "keeps the spaces", text="<x>\na")


def test_a_chat_of_gemma_4_has_one_bos_where_its_tokenizer_adds_one(ollama, tmp_path):
    tokenizer = splitting_tokenizer("sentencepiece")
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.add_tokens(["<|turn>", "<turn|>"], special_tokens=True)
    tokenizer.add_bos_token = True
    tokenizer.chat_template = real_template("gemma4")
    jaxoff.export(from_torch(torch_model("gemma4_text"), tokenizer), tmp_path, "gguf")
    ollama.create("chat", tmp_path / "Modelfile")
    chat = [{"role": "user", "content": "the Work"}]
    options = {"num_thread": 1, "num_predict": 1}
    answer = ollama.post("chat", model="chat", messages=chat, think=False, options=options)
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert answer["prompt_eval_count"] == len(expected)
    if llama_cpp.INSTALLED:
        plain = tokenizer.encode(MIXED)
        assert plain[0] == tokenizer.bos_token_id
        assert llama_cpp.tokens(tmp_path / "model.gguf", MIXED) == plain


def always_drawing(token, name, stops):
    """A model whose likeliest token is always this one, since its blocks add nothing."""
    model = torch_model(name, eos_token_id=stops, tie_word_embeddings=False)
    for weight in model.model.layers.parameters():
        if weight.ndim > 1:
            weight.data.zero_()
    model.model.embed_tokens.weight.data.fill_(1)
    model.lm_head.weight.data.zero_()[token] = 1
    return from_torch(model, own_tokenizer(model))


@pytest.mark.parametrize(
    ("name", "token", "stops", "reason"),
    [
        ("qwen3", 70, [1, 70], "stop"),
        case("qwen3", 70, [1, 71], "length", in_ci=False),
        case("llama", 70, [1, 70], "stop", in_ci=False),
        case("gemma3_text,linear", 106, [1], "length", in_ci=False),
    ],
)
def test_it_stops_at_the_models_stop_tokens_and_no_others(
    ollama, tmp_path, name, token, stops, reason
):
    model = created(ollama, always_drawing(token, name, stops), tmp_path)
    assert generate(ollama, model, "the", num_predict=2, temperature=0)["done_reason"] == reason


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("recipe", ["Q2_K", "IQ4_XS", "Q4_K_M", "Q8_0"])
def test_each_of_its_engines_reads_quantized_tensors(ollama, tmp_path, name, recipe):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
    model = torch_model(name, num_hidden_layers=1, **sizes)
    params = rounded(from_torch(model, own_tokenizer(model)), recipe=recipe, format="gguf")
    error = error_in_ollama(ollama, params, tmp_path, partial(jaxoff.apply, params))
    assert error < 0.2  # It rounds each layer's inputs to 8 bits.


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "pooling"),
    [
        *itertools.product(("llama", "qwen3", "qwen3_moe", "ministral3"), ("lasttoken", "mean")),
        *itertools.product(("llama", "qwen3"), ["cls"]),
        *itertools.product(("qwen2", "qwen3_5_text", "deepseek_v3,one group"), ["lasttoken"]),
        *itertools.product(("gemma3_text,linear", "gemma4_text"), ["lasttoken"]),
    ],
)
def test_it_gives_an_embedding_models_vector(ollama, tmp_path, name, pooling):
    model = torch_model(name)
    tokenizer = appending_eos(own_tokenizer(model))
    source = tmp_path / "source"
    model.model.save_pretrained(source)
    tokenizer.save_pretrained(source)
    add_pooling(source)
    edit_json(source / "1_Pooling" / "config.json", pooling_mode=pooling)
    params = jaxoff.load(source)
    embed = partial(
        ollama.post,
        "embed",
        model=created(ollama, params, tmp_path / "out"),
        input="Work",
        options={"num_thread": 1},
    )
    obstacle = engine_obstacle(params)
    if obstacle and "cannot run" in obstacle:
        with pytest.raises(AssertionError, match="Ollama answered"):
            embed()
        return
    states = model.model(torch.tensor([tokenizer.encode("Work")]))[0][0].detach()
    expected = {"lasttoken": states[-1], "mean": states.mean(0), "cls": states[0]}[pooling]
    error = np.abs(embed()["embeddings"][0] - (expected / expected.norm()).numpy()).max()
    assert (error > 2e-3) == bool(obstacle)
