"""What a job reads: the model's own text, its blend with data, fresh samples to distil on, and
`effort`.
"""

import json
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

import jaxoff
from jaxoff import Config, JaxoffError, JaxoffWarning, Offload, Training, Tuning
from jaxoff.data.openings import draw_openings, keep_most_varied
from jaxoff.data.phrases import CODE, LANGUAGES
from jaxoff.fitting import fit, own_text
from jaxoff.fitting.training import tuning
from jaxoff.formats.loading import load_shapes
from jaxoff.jobs.arguments import machine_for
from jaxoff.planning.workloads import tuning_workload, workload_of
from jaxoff.planning.writing import place_writing
from jaxoff.runtime.folders import hold_folder
from jaxoff.runtime.resuming import open_journal
from tests.jobs.test_plan import LLAMA_70B
from tests.tiny import TOKENS, VOCABULARY, config, quantized

TEXTS = ["".join(row) for row in np.random.default_rng(0).choice(list("abcdefghij"), (200, 24))]


def workload(params, **settings):
    cfg = Config(**settings)
    return workload_of(machine_for(params, cfg), params, cfg)


@pytest.fixture
def samples_read(monkeypatch):
    read = []

    def noting(*arguments):
        read.append(own_text.all_samples(*arguments))
        return read[-1]

    for module in (fit, tuning):
        monkeypatch.setattr(module, "all_samples", noting)
    return read


@pytest.mark.download
def test_openings_follow_the_vocabulary_and_the_chat_template():
    params = load_shapes("HuggingFaceTB/SmolLM2-135M-Instruct")
    texts = [params.tokenizer.decode(each.tokens) for each in draw_openings(params, 900, 256, [0])]
    chat = params.tokenizer.apply_chat_template(
        [{"role": "user", "content": "@"}], tokenize=False
    ).partition("@")[0]
    assert sum(text.startswith(chat) for text in texts) == 300
    counts = Counter(text.removeprefix(chat) for text in texts)
    assert all(counts[phrase] for phrase in CODE)
    french, thai = (
        next(each for each in LANGUAGES if each.startswith(start)) for start in ("Le ", "ใน")
    )
    assert counts[french] > 3 * counts[thai]
    assert len(counts) > 300


def test_a_template_that_writes_the_date_gives_the_same_job_on_any_day(llama):
    llama.tokenizer.chat_template = (
        "{{ strftime_now('%Y') }}{% for each in messages %}{{ each.content }}{% endfor %}"
    )
    opening = draw_openings(llama, 2, 24, [0])[1].tokens
    chat = workload(llama, data=[[{"role": "user", "content": "Hello"}]]).given.columns[
        "input_ids"
    ][0]
    assert all("2025" in llama.tokenizer.decode(ids).replace(" ", "") for ids in (opening, chat))


def test_the_tokenizer_is_loaded_only_where_the_budget_has_room(llama, work_root):
    def settings(size, **more):
        return config(
            data=None,
            samples=32,
            seq_len=24,
            method="solve",
            offload=Offload(host_memory=size, **more),
        )

    def calibration(cfg):
        return jaxoff.quantize(llama, cfg).report.calibration

    llama.assets = replace(llama.assets)  # a copy that has not loaded it
    roomy = jaxoff.plan(llama, settings("9GB")).host_bytes
    with pytest.warns(JaxoffWarning, match="no room for the tokenizer"):
        tight = calibration(settings(roomy - 10**8))
    assert not llama.assets.tokenizer_is_loaded
    assert calibration(settings(roomy)) == tight  # from the same journal
    assert calibration(settings(roomy, dir=work_root / "other")) != tight


def test_another_chat_template_makes_another_job(llama):
    before = workload(llama).identity
    llama.assets = llama.assets.with_files(
        {"chat_template.jinja": b"User: {{ messages[0].content }}"}
    )
    assert workload(llama).identity != before


def test_a_tokenizer_that_cannot_be_read_stops_no_job(llama):
    llama.assets = llama.assets.with_files({"tokenizer.json": b"{"})
    with pytest.warns(JaxoffWarning, match="random tokens"):
        openings = draw_openings(llama, 40, 2, [0])
    assert all(len(each.tokens) == 1 and each.tokens[0] < VOCABULARY for each in openings)


@pytest.mark.parametrize("seed", range(4))
def test_loops_and_repeats_are_dropped_within_their_kind(seed):
    random = np.random.default_rng(seed)
    rows, kinds = random.integers(0, 1000, (12, 32)), ["wide", "narrow"] * 6
    rows[1::2] = random.integers(1000, 1040, (6, 32))  # few tokens, as code has
    rows[1, 4:], rows[2] = 1001, rows[0]
    kept = keep_most_varied(rows, kinds, 10)
    assert sorted(kept.tolist()) == sorted(np.delete(rows, [1, 2], axis=0).tolist())


def test_each_text_goes_on_from_its_opening(llama, samples_read):
    quantized(llama, data=None, samples=32, seq_len=24, method="solve")
    openings, (samples,) = draw_openings(llama, 36, 24, [0, 0]), samples_read
    assert max(len(each.tokens) for each in openings) == 12
    for row in samples.columns["input_ids"].tolist():
        assert any(row[: len(each.tokens)] == each.tokens for each in openings)
    assert len(np.unique(samples.columns["input_ids"][:, 12:], axis=0)) == 32


def test_a_cache_that_does_not_fit_is_written_in_parts_to_the_same_text(llama):
    def placed(**budget):
        cfg = Config(samples=64, seq_len=64, offload=Offload(**budget))
        return place_writing(machine_for(llama, cfg), llama, samples)

    def written(writing):
        writer = own_text.Writer(llama, digest=str(writing.rows))  # so that it finds no kept text
        with open_journal(writing.run, [writing.rows], None) as journal:
            return own_text.all_samples(writer, samples, 0, writing, journal).columns["input_ids"]

    samples = workload(llama, samples=64, seq_len=64)
    whole = placed()
    parts = placed(device_memory=whole.run.usage.device // 4)
    assert (whole.rows, parts.run.placement.activations) == (72, "device")
    assert parts.rows < 18
    # A rare draw may fall on a rounding error.
    assert (written(whole) == written(parts)).all(axis=1).mean() > 0.9


def test_a_blend_keeps_all_of_the_data(llama, samples_read):
    result = quantized(llama, data=TOKENS[:16], own_share=0.5, method="solve")
    np.testing.assert_array_equal(samples_read[0].columns["input_ids"][:16], TOKENS[:16])
    assert result.report.calibration["tokens"] == TOKENS.size


def test_only_text_is_blended_unless_the_share_is_given(llama, folder_of):
    def written(params=llama, **settings):
        return workload(params, **{"data": TEXTS, "samples": 32, "seq_len": 24} | settings).written

    assert (written(), written(own_share=0.5), written(own_share=0)) == (16, 32, 0)
    assert (
        written(data=TOKENS)
        == written(method="rtn")
        == written(training=Config.efficientqat(3).training)
        == 0
    )
    t5 = jaxoff.load(folder_of("t5"))
    assert written(t5) == 0
    with pytest.raises(JaxoffError, match="own_share is 0.5.*cannot write"):
        written(t5, own_share=0.5)
    with pytest.raises(JaxoffError, match="below 1"):
        Config(own_share=1)
    cfg = Config(data=TEXTS, own_share=0.5)
    assert tuning_workload(machine_for(llama, cfg), llama, cfg).own is None


def test_a_wide_model_writes_many_short_texts(tmp_path, llama):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    huge = load_shapes(tmp_path)
    huge.assets = llama.assets
    own = workload(huge, data=["abc" * 3000], samples=4, seq_len=600).own
    assert (own.kept, own.length) == (20, 60)


def test_a_later_job_finds_the_text_of_the_same_model_and_seed(llama, run, monkeypatch):
    def job(params=llama, **settings):
        parts.clear()
        small = {"data": None, "samples": 32, "seq_len": 24, "method": "solve"}
        return quantized(params, **small | settings).report.calibration, len(parts)

    def noting(*arguments):
        parts.append(decode(*arguments))
        return parts[-1]

    parts = []
    decode = own_text.decode
    monkeypatch.setattr(own_text, "decode", noting)
    first, written = job()
    assert written == 1
    assert job(training=Training(validation=0.1)) == (first, 0)
    assert job(seed=1)[1] == 1
    other = llama.with_leaves({"model.norm.scale": 2 * llama["model"]["norm"]["scale"]})
    assert job(other)[1] == 1
    assert run("cache")[1].count("own text, kept for later jobs") == 3
    run("cache", "--clean")
    assert job() == (first, 1)


def test_a_job_says_that_it_waits_for_another_ones_text(llama, work_root):
    small = {"data": None, "samples": 32, "seq_len": 24, "method": "solve"}
    first = quantized(llama, **small).report.calibration
    (folder,) = work_root.glob("jaxoff-text-*")
    waits = []

    def end_the_other_job(event):
        if "Waiting for another job" in str(event):
            waits.append(str(event))
            other_job.close()

    with ExitStack() as other_job:
        other_job.enter_context(hold_folder(folder))
        small |= {"training": Training(validation=0.1), "on_event": end_the_other_job}
        assert quantized(llama, **small).report.calibration == first
    assert len(waits) == 1
    assert str(folder) in waits[0]


def test_the_distillation_reads_what_the_blocks_have_not(llama):
    both = workload(llama, data=TEXTS, samples=32, seq_len=24, e2e_epochs=2)
    tuning = both.for_tuning
    assert (len(tuning.given), tuning.written, tuning.passes) == (64, 32, 1)
    assert not set(map(bytes, tuning.given.columns["input_ids"])) & set(
        map(bytes, both.given.columns["input_ids"])
    )
    for settings in (
        {"own_share": 0},
        {"tuning": Tuning(loss="next_token")},
        {"training": Config.efficientqat(3).training},
    ):
        tuning = workload(llama, data=TOKENS, e2e_epochs=2, **settings).for_tuning
        assert (tuning.count, tuning.own, tuning.passes) == (32, None, 2)


def test_the_best_effort_distils_on_fresh_text(llama, samples_read):
    report = quantized(llama, data=None, samples=32, seq_len=24, effort="best").report
    assert report.tuned.steps == 30
    assert samples_read[1].seen_shares(samples_read[0]).mean() < 0.5
    assert (report.settings["method"], report.settings["e2e_epochs"]) == ("block_ap", 1)


def test_settings_that_are_given_override_the_effort(llama):
    def chosen(cfg):
        return cfg.chosen_method, cfg.chosen_epochs

    assert chosen(replace(Config(), effort="fast")) == ("solve", 0)
    assert chosen(Config(effort="fast", method="block_ap", e2e_epochs=2)) == ("block_ap", 2)
    assert chosen(Config(effort="best", e2e_epochs=0)) == ("block_ap", 0)
    assert chosen(Config.efficientqat(3, effort="fast")) == ("block_ap", 0)
    assert (
        workload(llama, effort="fast").count
        < workload(llama).count
        < workload(llama, effort="best").count
    )
    assert workload(llama, effort="best", samples=5).count == 5


def test_the_plan_times_each_effort_from_data_that_can_be_read_once(llama):
    planned = jaxoff.plan(llama, config(data=iter(TEXTS), seq_len=24, effort="fast"))
    fast, normal, best = planned.seconds_by_effort.values()
    assert planned.seconds == fast < normal < best
    assert "best" in repr(planned)
