"""Sampling, stop strings and streams, against transformers."""

import json
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers

import jaxoff
from jaxoff.jobs.continuation import Continuation
from jaxoff.runtime.decoding import LEAST_FOR_LOOP
from jaxoff.runtime.sampling import Sampling, choose_tokens, process_logits
from tests.tiny import BOS, EXHAUSTIVE, SMOLLM, TOKENS, VOCABULARY, tiny_model, tiny_tokenizer

PROMPTS = [TOKENS[0, :9], TOKENS[1, :4]]


@pytest.mark.parametrize(
    ("penalty", "temperature", "top_k", "top_p"),
    [
        (1.3, 0.7, 40, 0.9),
        (0.8, 2.0, 5000, 0.5),
        (1.0, 1.0, 1, 1.0),
        (2.0, 0.3, 500, 0.0),
        (1.0, 3.0, 900, 0.99),
    ],
)
def test_logits_are_those_of_transformers_processors(penalty, temperature, top_k, top_p):
    rng = np.random.default_rng(0)
    logits, history = (
        3 * rng.normal(size=(8, 1000)).astype(np.float32),
        rng.integers(0, 999, (8, 300)),
    )
    logits[0] -= 50  # all negative
    logits[1, -1] = 9  # the filler -1 must not stand for this token
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
    ]
    expected = transformers.LogitsProcessorList(processors)(
        torch.tensor(history), torch.tensor(logits)
    )
    numbers = map(np.float32, (top_k, top_p, penalty))
    sampling = Sampling(jax.random.key(0), np.float32(temperature), np.zeros(0), *numbers)
    padded = np.pad(history, ((0, 0), (2, 2)), constant_values=-1)
    np.testing.assert_allclose(
        jax.jit(process_logits)(logits, padded, sampling), expected, rtol=1e-6
    )


def test_a_part_of_a_batch_draws_what_it_draws_in_the_whole():
    def draw(rows, **part):
        sampling = Sampling(jax.random.key(1), np.float32(1), np.zeros(0), **part)
        return jax.jit(choose_tokens)(np.zeros((rows, 1024)), None, 7, sampling)

    chances = np.asarray(jax.random.uniform(jax.random.fold_in(jax.random.key(1), 7), (5,)))
    np.testing.assert_array_equal(draw(5), (1024 * chances).astype(int))
    np.testing.assert_array_equal(
        draw(3, first_row=3, batch_rows=5), np.asarray(draw(5))[[3, 4, 0]]
    )


@pytest.mark.parametrize(
    ("family", "count"),
    [("llama", LEAST_FOR_LOOP + 3), ("t5", 10), pytest.param("gpt2", 10, marks=EXHAUSTIVE)],
)
@pytest.mark.usefixtures("early_loop")
def test_greedy_with_a_repetition_penalty(folder_of, family, count):
    params, options = (
        jaxoff.load(folder_of(family)),
        {"max_new_tokens": count, "repetition_penalty": 1.5},
    )
    written = jaxoff.generate(params, PROMPTS, **options)
    for prompt, row in zip(PROMPTS, written, strict=True):
        expected = tiny_model(family).generate(torch.tensor(prompt[None]), **options)[0].tolist()
        expected = expected[1 if family == "t5" else len(prompt) :]
        assert row[: len(expected)].tolist() == expected


def with_generation_config(folder, tmp_path, **entries):
    folder = shutil.copytree(folder, tmp_path / "model", dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps(entries))
    return jaxoff.load(folder)


@pytest.mark.parametrize(
    "entries", [{"temperature": 0.8, "top_p": 0.6, "repetition_penalty": 1.2}, {}]
)
def test_the_generation_config_gives_transformers_distribution(folder_of, tmp_path, entries):
    params = with_generation_config(
        folder_of("llama"), tmp_path, do_sample=True, max_new_tokens=1, **entries
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    (scores,) = model.generate(
        torch.tensor([[BOS]]), output_scores=True, return_dict_in_generate=True
    ).scores
    expected = scores[0].softmax(-1).numpy()
    drawn = jaxoff.generate(params, np.full((4000, 1), BOS), generation_config=True)
    shares = np.bincount(drawn.ravel(), minlength=VOCABULARY) / 4000
    np.testing.assert_array_equal(shares > 0, expected > 0)
    assert np.abs(shares - expected).max() < 0.02


def test_the_generation_config_counts_only_on_request_and_below_arguments(
    folder_of, tmp_path, llama
):
    greedy = jaxoff.generate(llama, "Hi")
    params = with_generation_config(
        folder_of("llama"), tmp_path, do_sample=True, temperature=5, max_new_tokens=3
    )
    assert jaxoff.generate(params, "Hi") == greedy
    assert (
        jaxoff.generate(params, "Hi", generation_config=True, temperature=0.0, max_new_tokens=32)
        == greedy
    )
    params = with_generation_config(
        folder_of("llama"), tmp_path, temperature=5, stop_strings=greedy[6], num_beams=4
    )
    with pytest.warns(jaxoff.JaxoffWarning, match="sets num_beams, which"):
        assert (
            jaxoff.generate(params, "Hi", generation_config=True) == greedy.partition(greedy[6])[0]
        )
    with pytest.raises(jaxoff.JaxoffError, match="generation config, top_p is 7"):
        jaxoff.generate(
            with_generation_config(folder_of("llama"), tmp_path, top_p=7),
            "Hi",
            generation_config=True,
        )


@pytest.mark.usefixtures("early_loop")
def test_stop_strings_end_each_row_and_the_work(llama):
    prompts, options = ["Hi there", "Ho"], {"max_new_tokens": LEAST_FOR_LOOP + 3}
    whole = jaxoff.generate(llama, prompts, **options)
    stop = [whole[0][3:6], whole[1][8:10]]
    expected = [text[: min(text.find(each) for each in stop if each in text)] for text in whole]
    assert (
        jaxoff.generate(llama, prompts, stop=stop, on_event=(events := []).append, **options)
        == expected
    )
    assert events[-1].done < events[-1].total

    pieces = []
    assert jaxoff.generate(llama, prompts, stop=stop, on_text=pieces.append, **options) == expected
    assert ["".join(row) for row in zip(*pieces, strict=True)] == expected
    assert len(pieces) > 2

    rows = [llama.tokenizer.encode(text) for text in prompts]
    for prompt, row in zip(
        rows, jaxoff.generate(llama, rows, stop=stop, **options).tolist(), strict=True
    ):
        theirs = (
            tiny_model("llama")
            .generate(torch.tensor([prompt]), **options)[0, len(prompt) :]
            .tolist()
        )
        end = next(
            n
            for n in range(len(theirs))
            if any(each in llama.tokenizer.decode(theirs[:n]) for each in stop)
        )
        assert row == theirs[:end] + theirs[end - 1 : end] * (len(row) - end)


def test_a_special_token_may_be_a_stop_string(llama):
    ids = jaxoff.generate(llama, llama.tokenizer.encode("Hi")).tolist()
    special, tokenizer = llama.tokenizer.convert_ids_to_tokens(ids[4]), tiny_tokenizer("llama")
    tokenizer.add_special_tokens({"additional_special_tokens": [special]})
    params = jaxoff.Params(llama, llama.config, tokenizer)
    assert jaxoff.generate(params, "Hi", stop=special) == llama.tokenizer.decode(
        ids[: ids.index(ids[4])]
    )


def stream(tokenizer, text, stop=()):
    new, continuation = np.array(tokenizer.encode(text)), Continuation(tokenizer, [], [], stop)
    pieces = []
    for count in range(1, len(new) + 1):
        continuation.find_end(new[:count])
        pieces.append(continuation.take_piece(new[:count], count == len(new)))
    at_once = Continuation(tokenizer, [], [], stop)
    at_once.find_end(new)
    assert "".join(pieces) == at_once.read_text(new)
    return pieces


def test_a_stream_holds_back_what_may_still_change():
    tokenizer = tiny_tokenizer("gpt2")
    assert stream(tokenizer, "xaab!abcd", ["abc"]) == ["x", "", "a", "", "ab!", "", "", "", ""]
    assert stream(tokenizer, "xab", ["abc"]) == ["x", "", "ab"]
    assert "".join(stream(tokenizer, "xabc", ["abc", "b"])) == "xa"
    tokenizer.clean_up_tokenization_spaces = True
    assert "".join(stream(tokenizer, "Well , I do n ' t know .")) == "Well, I don't know."


def test_a_batch_of_chats(llama):
    chats = [
        [{"role": "user", "content": "Hi"}],
        [{"role": "system", "content": "A"}, {"role": "user", "content": "B"}],
    ]
    assert jaxoff.generate(llama, chats) == jaxoff.generate(llama, ["[user]Hi", "[system]A[user]B"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_p": 1.5}, "top_p is 1.5"),
        ({"top_k": 2.5}, "top_k is 2.5"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"stop": ["a", ""]}, "none empty"),
        ({"on_text": True}, "on_text is True"),
        ({"prompt": [[{"role": "user", "content": "Hi"}], []]}, "only texts and chats"),
        ({"prompt": ["Hi", [3, 4]]}, "only texts and chats"),
    ],
)
def test_a_mistake_is_refused(llama, options, message):
    with pytest.raises(jaxoff.JaxoffError, match=message):
        jaxoff.generate(llama, **{"prompt": "Hi"} | options)


def test_top_p_without_a_temperature_warns(llama):
    with pytest.warns(jaxoff.JaxoffWarning, match="Give a temperature"):
        jaxoff.generate(llama, "Hi", top_p=0.5)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.cpu_devices
@pytest.mark.parametrize(
    "parallel", [jaxoff.Parallel(data=2, tensor=2), jaxoff.Parallel(pipeline=2)], ids=str
)
@pytest.mark.usefixtures("early_loop")
def test_sampling_is_the_same_offloaded_and_on_a_mesh(llama, parallel):
    options = {"max_new_tokens": LEAST_FOR_LOOP, "temperature": 0.9, "top_k": 20, "top_p": 0.8}
    options |= {"repetition_penalty": 1.3}
    expected = jaxoff.generate(llama, PROMPTS, **options)
    for placement in ({"parallel": parallel}, {"offload": jaxoff.Offload(weights="disk")}):
        np.testing.assert_array_equal(
            jaxoff.generate(llama, PROMPTS, **options, **placement), expected
        )


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.download
def test_chats_of_a_real_model_against_transformers():
    name = f"{SMOLLM}-Instruct"
    params, model = (
        jaxoff.load(name),
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    )
    tokenizer, options = params.tokenizer, {"max_new_tokens": 24, "repetition_penalty": 1.2}
    chats = [
        [{"role": "user", "content": text}]
        for text in ("Name three fruits.", "What is the capital of France?")
    ]
    for chat, text in zip(
        chats, jaxoff.generate(params, chats, stop=", and", **options), strict=True
    ):
        ids = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        ).input_ids
        new = model.generate(ids, stop_strings=", and", tokenizer=tokenizer, **options)[
            0, ids.shape[1] :
        ]
        assert text == tokenizer.decode(new, skip_special_tokens=True).partition(", and")[0]
    pieces = stream(tokenizer, "a 🦜 and 鸚鵡")
    assert ("".join(pieces), "" in pieces) == ("a 🦜 and 鸚鵡", True)
