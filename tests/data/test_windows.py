"""Samples that would be alike or mostly cut, and the KL that is reported for them."""

import string

import numpy as np
import pytest

import jaxoff
from jaxoff import JaxoffWarning, Training
from jaxoff.fitting.training import trainer
from tests.data.samples import rows_of
from tests.tiny import BOS, TOKENS, held_out_and_unseen, quantized


def random_texts(count, length, seed):
    return [
        "".join(row)
        for row in np.random.default_rng(seed).choice(list(string.ascii_letters), (count, length))
    ]


def chats(prompt_length, turns):
    (prompt,) = random_texts(1, prompt_length, 0)
    return [[{"role": "s", "content": prompt}, {"role": "u", "content": turn}] for turn in turns]


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_rows_that_share_a_long_start_are_calibrated_on_what_differs(folder_of, family):
    params, turns = jaxoff.load(folder_of(family)), random_texts(16, 12, 1)
    pairs = [(random_texts(1, 330, 0)[0] + turn, "ok") for turn in turns]
    for data in (pairs, chats(330, turns))[: 2 if family == "llama" else 1]:
        with pytest.warns(
            JaxoffWarning, match="16 of 16 samples are longer than 48 tokens.*much alike.*--seq-len"
        ):
            rows = rows_of(params, data)
        assert {len(row) for row in rows} == {48}
        assert all(
            any(turn in text for text in params.tokenizer.batch_decode(rows)) for turn in turns
        )
        assert family == "t5" or {row[0] for row in rows} == {BOS}


def test_long_chats_give_windows_from_all_over(llama):
    turns = random_texts(16, 400, 1)
    with pytest.warns(JaxoffWarning, match="lose most of their tokens"):
        rows, again = (rows_of(llama, chats(1, turns)) for _ in range(2))
    starts = [max(turn.find(llama.tokenizer.decode(row[-20:])) for turn in turns) for row in rows]
    assert rows == again
    assert 0 <= min(starts) < 150 < 250 < max(starts)


def test_chats_that_nearly_fit_are_cut_at_their_end(llama):
    data = chats(1, random_texts(16, 50, 1))
    with pytest.warns(
        JaxoffWarning, match="16 of 16 .* longer than 48 tokens, and lose 160 tokens"
    ):
        rows = rows_of(llama, data)
    assert sorted(rows) == sorted(
        llama.tokenizer.apply_chat_template(each)["input_ids"][:48] for each in data
    )


def test_a_window_of_labelled_ids_has_labels(llama):
    rows = [
        {"input_ids": row, "labels": np.where(np.arange(24) < 20, -100, row)} for row in TOKENS[:4]
    ]
    with pytest.warns(JaxoffWarning, match="longer than 16"):
        assert rows_of(llama, rows, seq_len=16, column="labels") == TOKENS[:4, 20:].tolist()


@pytest.mark.filterwarnings("ignore:The samples are much alike")
@pytest.mark.parametrize("e2e_epochs", [0, 1])
def test_the_reported_kl_is_that_of_the_tokens_that_differ(llama, e2e_epochs):
    shared = np.where(np.arange(24) < 20, TOKENS[0], TOKENS)
    result = quantized(llama, data=shared, method="solve", e2e_epochs=e2e_epochs, own_share=0)
    unseen = held_out_and_unseen(shared)
    assert (unseen["labels"][:, :21] == -100).all()
    assert result.report.held_out_kl == pytest.approx(
        jaxoff.evaluate(result, unseen, reference=llama).kl, rel=1e-3
    )
    assert (
        result.report.held_out_kl
        > 1.5 * jaxoff.evaluate(result, unseen["input_ids"], reference=llama).kl
    )


def test_what_the_blocks_were_fitted_to_does_not_count_after_distilling(llama, monkeypatch):
    scored, score = [], trainer.score

    def noting(batches, *rest):
        scored.append(list(batches))
        return score(scored[-1], *rest)

    monkeypatch.setattr(trainer, "score", noting)
    result = quantized(llama, method="solve", e2e_epochs=1, training=Training(validation=0.25))
    fitted = TOKENS[np.random.default_rng(0).permutation(32)[8:]].tolist()
    held_out = [(batch["input_ids"][0].tolist(), batch["labels"][0]) for batch in scored[-1]]
    assert result.report.held_out_kl > 0
    assert any(ids in fitted for ids, _ in held_out)
    assert all((labels == -100).all() for ids, labels in held_out if ids in fitted)


def test_no_kl_is_reported_for_samples_that_were_all_fitted(llama):
    with pytest.warns(JaxoffWarning, match="much alike"):
        assert quantized(llama, data=TOKENS[[0] * 32], method="solve").report.held_out_kl is None
    assert (
        quantized(llama, method="solve", training=jaxoff.Training(validation=0)).report.held_out_kl
        is None
    )
