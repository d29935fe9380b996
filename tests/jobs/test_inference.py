import itertools

import jax
import numpy as np
import pytest
import scipy.stats
import torch

import jaxoff
from jaxoff.runtime.decoding import LEAST_FOR_LOOP
from jaxoff_torch import from_torch, to_torch
from tests.tiny import BOS, TOKENS, VOCABULARY, relative_error, rounded, tiny_model

IDS = TOKENS[:2, :12]


def test_apply_works_under_jit_and_vmap(llama):
    params = rounded(llama, bits=3, symmetric=False)
    expected = jaxoff.apply(params, IDS)
    for logits in (
        jax.jit(jaxoff.apply)(params, IDS),
        jax.jit(lambda: jaxoff.apply(params, IDS))(),
        jax.vmap(jaxoff.apply, (None, 0))(params, IDS),
        jaxoff.apply(jax.jit(jaxoff.dequantize)(params), IDS.tolist()),
    ):
        assert relative_error(logits, expected) < 1e-5


def test_a_bad_token_is_never_silently_another(llama):
    with pytest.raises(jaxoff.JaxoffError, match="token id 128"):
        jaxoff.apply(llama, [[1, 128]])
    for params, bad in itertools.product(
        (llama, rounded(llama, embedding_bits=8, format="dense")), (128, -1)
    ):
        assert np.isnan(jax.jit(jaxoff.apply)(params, np.array([[1, bad]]))[0, 1]).all()


def test_more_tokens_than_learned_positions(folder_of):
    gpt2 = jaxoff.load(folder_of("gpt2"))
    with pytest.raises(jaxoff.JaxoffError, match="64 positions"):
        jaxoff.apply(gpt2, np.ones((1, 65), int))
    with pytest.raises(jaxoff.JaxoffError, match="64 positions"):
        jaxoff.generate(gpt2, "a" * 60)


def test_the_pytree_keeps_its_tokenizer_and_ignores_its_report(llama):
    assert jax.tree.structure(rounded(llama, seed=1)) == jax.tree.structure(rounded(llama, seed=2))
    identity = jax.jit(lambda params: params)
    assert identity(llama).tokenizer is llama.tokenizer
    assert identity(jaxoff.Params(llama, llama.config)).tokenizer is None
    assert repr(rounded(llama)).endswith("14 layers at 8 bits, symmetric, per channel)")


def test_text_chat_and_sampling(llama):
    ids = llama.tokenizer("[user]Hi").input_ids
    expected = llama.tokenizer.decode(jaxoff.generate(llama, ids), skip_special_tokens=True)
    assert (
        jaxoff.generate(llama, [{"role": "user", "content": "Hi"}])
        == jaxoff.generate(llama, "[user]Hi")
        == expected
    )
    first, again, other = (
        jaxoff.generate(llama, "[user]Hi", temperature=1, seed=seed) for seed in (0, 0, 1)
    )
    assert first == again != other


@pytest.mark.parametrize("rows", [1, 3])  # packed kernels, and weights that are unpacked once
@pytest.mark.usefixtures("early_loop")
def test_the_compiled_loop_samples_and_ends_as_the_offloaded_walk_does(rows):
    model = tiny_model("llama", tie_word_embeddings=True, eos_token_id=None)
    params = rounded(from_torch(model), bits=3, group_size=32, embedding_bits=8, format="dense")

    def written(params, **options):
        return jaxoff.generate(
            params, TOKENS[:rows, :5], max_new_tokens=LEAST_FOR_LOOP, temperature=0.7, **options
        )

    walked = written(params, offload=jaxoff.Offload(weights="disk"))
    np.testing.assert_array_equal(written(params), walked)
    endings = walked[:, 20].tolist()
    ends = np.isin(walked, endings).argmax(axis=1)
    expected = [
        row[np.minimum(np.arange(ends.max() + 1), end)]
        for row, end in zip(walked, ends, strict=True)
    ]
    np.testing.assert_array_equal(
        written(jaxoff.Params(params, params.config | {"eos_token_id": endings})), expected
    )


def test_evaluate_shows_progress_by_the_batch(llama):
    jaxoff.evaluate(llama, np.tile(TOKENS, (3, 1)), on_event=(events := []).append)
    assert {
        "Device: " + jax.devices()[0].device_kind,
        "Evaluating: 1/12",
        "Evaluating: 12/12",
        "Scoring: 3/3",
    } <= {str(event).partition(",")[0] for event in events}


def test_sampling_follows_the_models_distribution(llama):
    drawn = jaxoff.generate(llama, np.full((4000, 1), BOS), max_new_tokens=1, temperature=0.5)
    expected = jax.nn.softmax(jaxoff.apply(llama, [BOS])[0] / 0.5)
    assert np.abs(np.bincount(drawn[:, 0], minlength=VOCABULARY) / 4000 - expected).max() < 0.02


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_evaluate_against_torch_over_several_pieces_of_vocabulary(family):
    source = tiny_model(family, vocab_size=9000)
    reference = from_torch(source)
    params = rounded(reference, bits=3, symmetric=False)
    ids = np.random.default_rng(0).integers(0, 9000, (3, 20))
    result = jaxoff.evaluate(params, ids, reference=reference)

    halves = (ids[:, :10], ids[:, 10:]) if family == "t5" else (ids, ids)
    inputs = {"input_ids": torch.tensor(halves[0]), "labels": torch.tensor(halves[1])}
    with torch.no_grad():
        ours, theirs = to_torch(params)(**inputs), source(**inputs)
    q, p = (
        output.logits[:, : None if family == "t5" else -1].log_softmax(-1)
        for output in (ours, theirs)
    )
    assert result.tokens == q[..., 0].numel()
    assert result.perplexity == pytest.approx(ours.loss.exp().item(), rel=1e-4)
    assert result.reference_perplexity == pytest.approx(theirs.loss.exp().item(), rel=1e-4)
    assert result.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-2)
    by_token = (p.exp() * (p - q)).sum(-1)
    quantiles = by_token.quantile(torch.tensor([0.5, 0.99, 1])).tolist()
    assert [result.kl_median, result.kl_p99, result.kl_max] == pytest.approx(quantiles, rel=1e-2)
    by_sample = by_token.mean(-1)
    assert result.kl_standard_error == pytest.approx(scipy.stats.sem(by_sample.numpy()), rel=1e-2)
    assert result.top1_agreement == pytest.approx(
        (p.argmax(-1) == q.argmax(-1)).float().mean().item()
    )


def test_evaluate_uses_all_of_a_text_and_ignores_padding(tmp_path, llama):
    (tmp_path / "text.txt").write_text("abcdefghij" * 5)
    whole = jaxoff.evaluate(llama, tmp_path / "text.txt", seq_len=21)
    long, short = (jaxoff.evaluate(llama, ["abcdefghij" * count]).perplexity for count in (2, 1))
    assert (whole.tokens, whole.kl) == (50, None)
    assert whole.perplexity == pytest.approx(long**0.8 * short**0.2, rel=1e-4)


def test_the_standard_error_weighs_samples_by_their_tokens(llama):
    """For a long run of samples it is what the jackknife gives."""
    params, lengths = (
        rounded(llama, bits=3, symmetric=False),
        np.random.default_rng(0).integers(2, 25, len(TOKENS)),
    )
    mask = np.arange(TOKENS.shape[1]) < lengths[:, None]
    result = jaxoff.evaluate(params, {"input_ids": TOKENS, "attention_mask": mask}, reference=llama)
    q, p = (np.asarray(jax.nn.log_softmax(jaxoff.apply(each, TOKENS))) for each in (params, llama))
    sums = ((np.exp(p) * (p - q)).sum(axis=-1)[:, :-1] * mask[:, 1:]).sum(axis=1)
    by_token = (np.exp(p) * (p - q)).sum(axis=-1)[:, :-1][mask[:, 1:]]
    assert result.kl_median == pytest.approx(np.median(by_token), rel=1e-2)
    without_each = (sums.sum() - sums) / ((lengths - 1).sum() - (lengths - 1))
    assert result.kl_standard_error == pytest.approx(
        without_each.std() * (len(sums) - 1) ** 0.5, rel=0.03
    )
    assert jaxoff.evaluate(params, TOKENS[:1], reference=llama).kl_standard_error is None
