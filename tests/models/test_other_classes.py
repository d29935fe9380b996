"""Embedding models, classifiers and T5's encoder come back as the class that they were."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers

import jaxoff
import jaxoff_torch
from jaxoff import JaxoffError
from tests.data.samples import rows_of
from tests.tiny import (
    EOS,
    TOKENS,
    edit_json,
    inputs_for,
    quantized,
    relative_error,
    rounded,
    tiny_model,
    tiny_tokenizer,
)

POOLING = {
    "modules.json": [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {
            "idx": 1,
            "name": "1",
            "path": "1_Pooling",
            "type": "sentence_transformers.models.Pooling",
        },
        {
            "idx": 2,
            "name": "2",
            "path": "2_Normalize",
            "type": "sentence_transformers.models.Normalize",
        },
    ],
    "1_Pooling/config.json": {"word_embedding_dimension": 64, "pooling_mode_lasttoken": True},
    "config_sentence_transformers.json": {"prompts": {"query": "Query: "}},
    "sentence_bert_config.json": {"max_seq_length": 64},
}
MIXED = [("*.0.*.down_proj", {"bits": 8}), ("*.1.*.down_proj", "skip")]


def saved(folder, family, name, **overrides):
    language_model = tiny_model(family, **overrides)
    model = getattr(transformers, name)(language_model.config).eval()
    holder = model.base_model if hasattr(model, "score") or hasattr(model, "classifier") else model
    holder.load_state_dict(
        (language_model if family == "t5" else language_model.base_model).state_dict(), strict=False
    )
    model.save_pretrained(folder)
    tiny_tokenizer(family).save_pretrained(folder)
    return model


def add_pooling(folder):
    (folder / "1_Pooling").mkdir()
    for name, content in POOLING.items():
        (folder / name).write_text(json.dumps(content))


def padded_inputs(name):
    inputs = inputs_for("t5" if name == "T5Model" else "llama")
    mask = np.arange(12) < np.array([[9], [12]])
    return inputs | {"input_ids": inputs["input_ids"] * mask, "attention_mask": mask * 1}


def output_of(model, inputs):
    with torch.no_grad():
        return model(**{name: torch.tensor(value) for name, value in inputs.items()})[0].numpy()


@pytest.mark.parametrize(
    ("family", "name", "overrides"),
    [
        ("mistral", "MistralModel", {}),
        ("qwen3", "Qwen3ForSequenceClassification", {"num_labels": 3}),
        ("llama", "LlamaForSequenceClassification", {"num_labels": 1, "tie_word_embeddings": True}),
        ("llama", "LlamaForTokenClassification", {}),
        ("gpt2", "GPT2ForSequenceClassification", {}),
        ("gpt2", "GPT2ForTokenClassification", {"num_labels": 5}),
        ("t5", "T5EncoderModel", {}),
    ],
)
def test_outputs_and_exports(tmp_path, family, name, overrides):
    model, inputs = saved(tmp_path / "source", family, name, **overrides), padded_inputs(name)
    params = jaxoff.load(tmp_path / "source")
    assert relative_error(jaxoff.apply(params, **inputs), output_of(model, inputs)) < 1e-4
    assert (
        relative_error(
            jaxoff.apply(jaxoff_torch.from_torch(model), **inputs), output_of(model, inputs)
        )
        < 1e-4
    )

    packed = rounded(params, bits=4, rules=MIXED if family in ("mistral", "qwen3") else ())
    out, expected = jaxoff.export(packed, tmp_path / "out"), jaxoff.apply(packed, **inputs)
    assert json.loads((out / "config.json").read_text())["architectures"] == [name]
    stock, problems = getattr(transformers, name).from_pretrained(out, output_loading_info=True)
    assert not any(problems.values())
    for again in (stock, jaxoff_torch.load(out), jaxoff_torch.to_torch(packed)):
        assert type(again).__name__ == name
        assert relative_error(output_of(again, inputs), expected) < 1e-4
    np.testing.assert_allclose(jaxoff.apply(jaxoff.load(out), **inputs), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "name"), [("llama", "LlamaForSequenceClassification"), ("t5", "T5EncoderModel")]
)
def test_fitting_beats_rounding_and_what_needs_a_head_is_refused(tmp_path, family, name):
    saved(tmp_path, family, name)
    params = jaxoff.load(tmp_path)
    fitted, plain = quantized(params, method="solve"), rounded(params, bits=3, symmetric=False)
    errors = [
        np.std(jaxoff.apply(each, TOKENS) - jaxoff.apply(params, TOKENS))
        for each in (fitted, plain)
    ]
    assert errors[0] < 0.9 * errors[1]
    assert fitted.report.held_out_kl is None
    assert (
        relative_error(jax.jit(jaxoff.apply)(params, TOKENS[:2]), jaxoff.apply(params, TOKENS[:2]))
        < 1e-5
    )
    events = []
    for job in (
        lambda: jaxoff.evaluate(params, TOKENS),
        lambda: jaxoff.generate(params, "a"),
        lambda: jaxoff.loss_and_grads(params, {"input_ids": TOKENS}),
        lambda: quantized(params, e2e_epochs=1, on_event=events.append),
        lambda: jaxoff.quantize(
            params, jaxoff.Config(average_bits=4, data=TOKENS), on_event=events.append
        ),
    ):
        with pytest.raises(JaxoffError, match=f"A {name} predicts no tokens"):
            job()
    assert all(str(event).startswith("Device: ") for event in events)
    with pytest.raises(JaxoffError, match="cannot write its own calibration text"):
        jaxoff.quantize(params)


def test_a_whole_t5_without_a_head(tmp_path):
    model, inputs = saved(tmp_path, "t5", "T5Model"), padded_inputs("T5Model")
    edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    assert (
        relative_error(jaxoff.apply(jaxoff.load(tmp_path), **inputs), output_of(model, inputs))
        < 1e-4
    )


# Qwen3-Embedding's config has the second.
@pytest.mark.parametrize("named", ["Qwen3Model", "Qwen3ForCausalLM"])
def test_an_embedding_model_keeps_its_class_and_its_pooling(tmp_path, named):
    saved(tmp_path / "source", "qwen3", "Qwen3Model", tie_word_embeddings=True)
    edit_json(tmp_path / "source" / "config.json", architectures=[named])
    add_pooling(tmp_path / "source")
    packed, inputs = (
        rounded(jaxoff.load(tmp_path / "source"), bits=4, rules=MIXED),
        inputs_for("qwen3"),
    )
    out = jaxoff.export(packed, tmp_path / "out")
    assert json.loads((out / "config.json").read_text())["architectures"] == [named]
    assert {name: json.loads((out / name).read_text()) for name in POOLING} == POOLING
    assert "library_name: sentence-transformers" in (out / "README.md").read_text()
    stock, problems = transformers.AutoModel.from_pretrained(out, output_loading_info=True)
    assert not any(problems.values())
    # Its tied table is a whole head, so it still gives logits.
    logits = output_of(stock, inputs) @ packed["model"]["embed_tokens"]["embedding"].T
    assert relative_error(jaxoff.apply(packed, **inputs), logits) < 1e-4

    jaxoff.export(jaxoff_torch.from_torch(tiny_model("llama")), out, overwrite=True)
    assert not [name for name in (*POOLING, "1_Pooling") if (out / name).exists()]


def test_an_encoder_is_calibrated_on_whole_texts_with_their_eos(tmp_path):
    saved(tmp_path, "t5", "T5EncoderModel")
    params = jaxoff.load(tmp_path)
    assert rows_of(params, ["abcde"]) == [params.tokenizer.encode("abcde")]
    assert rows_of(params, ["abcde"])[0][-1] == EOS
    for labels in ([0.0, 1.0], [-100, 1, -100]):  # a classifier's, which are no tokens
        assert rows_of(params, [{"input_ids": [5, 6, 7], "labels": labels}]) == [[5, 6, 7]]


@pytest.mark.parametrize(
    ("family", "name"),
    [("t5", "T5ForSequenceClassification"), ("gpt2", "GPT2ForQuestionAnswering")],
)
def test_other_classes_are_refused_by_name(tmp_path, family, name):
    getattr(transformers, name)(tiny_model(family).config).save_pretrained(tmp_path)
    with pytest.raises(JaxoffError, match=f"The class '{name}' is not supported"):
        jaxoff.load(tmp_path)
