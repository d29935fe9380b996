"""Jobs on a language model that is not built in."""

import json
import re
import threading

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import jaxoff
import jaxoff_torch
from jaxoff import JaxoffError, JaxoffWarning
from jaxoff_torch.engine import exporting
from tests.interop.engine.models import EXPERTS, SEQ2SEQ, config, files_of, logits_of, make, save
from tests.tiny import TOKENS, Crash, case, crash_after_block, edit_json, stock

TEXT_FILE = " ".join(map(str, range(600)))


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    return save(tmp_path_factory.mktemp("models") / "olmo")


@pytest.fixture(scope="module")
def exported(olmo):
    cfg = config(offload=jaxoff.Offload(dir=olmo.parent / "work"))
    return jaxoff_torch.quantize(olmo, cfg).export(olmo.parent / "exported")


def kl_between(module, reference, ids=TOKENS):
    own, exact = (logits_of(each, ids)[:, :-1].log_softmax(-1) for each in (module, reference))
    return float((exact.exp() * (exact - own)).sum(-1).mean())


def test_the_solve_beats_plain_rounding(olmo, exported):
    rounded = jaxoff_torch.quantize(olmo, config(method="rtn", data=None)).to_module()
    assert kl_between(stock(exported), stock(olmo)) < 0.6 * kl_between(rounded, stock(olmo))


def test_the_commands_need_no_further_flag(run, olmo, tmp_path):
    out = tmp_path / "out"
    flags = "--bits", 3, "--effort", "fast", "--samples", 32, "--seq-len", 24
    code, planned, _ = run("plan", olmo, *flags, "--json")
    assert code == 0
    code, _, log = run("quantize", olmo, out, *flags)
    assert code == 0, log
    assert "run by its own PyTorch code" in log and "Dense (a table): model.embed_tokens" in log
    size = (out / "model.safetensors").stat().st_size
    assert 0 < size - json.loads(planned)["output_bytes"] < 10_000  # the header

    described = json.loads(run("inspect", out, "--json")[1])
    assert (described["blocks"], len(described["quantized_layers"])) == (2, 14)
    assert described["report"]["spec"]["written_samples"] == 32
    assert "3 bits" in run("inspect", out)[1]

    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    ids = tokenizer("Hello", return_tensors="pt").input_ids
    expected = stock(out).generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
    text = run("generate", out, "Hello", "--max-new-tokens", 6)[1]
    assert text == tokenizer.decode(expected, skip_special_tokens=True) + "\n"

    again = tmp_path / "again"
    assert run("quantize", olmo, again, "--config", out / "jaxoff.json")[0] == 0
    assert files_of(again) == files_of(out)


def test_evaluate_gives_pytorchs_figures(run, olmo, exported, tmp_path):
    np.save(data := tmp_path / "ids.npy", TOKENS)
    figures = json.loads(
        run("evaluate", exported, "--reference", olmo, "--data", data, "--json")[1]
    )
    ids = torch.tensor(TOKENS)
    assert figures["kl"] == pytest.approx(kl_between(stock(exported), stock(olmo)), rel=1e-3)
    loss = stock(exported)(ids, labels=ids).loss
    assert figures["perplexity"] == pytest.approx(float(loss.detach().exp()), rel=1e-3)


def test_a_crash_and_the_disk_change_no_byte(olmo, exported, tmp_path):
    threads = threading.active_count()
    with pytest.raises(Crash):
        jaxoff_torch.quantize(olmo, config(on_event=crash_after_block(0)))
    assert threading.active_count() <= threads
    events = []
    on_disk = jaxoff.Offload(activations="disk", weights="disk")
    result = jaxoff_torch.quantize(olmo, config(offload=on_disk, on_event=events.append))
    assert "Resuming: 1 blocks" in str(events)
    assert files_of(result.export(tmp_path / "out")) == files_of(exported)


def test_a_module_in_memory_gives_the_same_and_is_left_alone(olmo, exported, tmp_path):
    module = transformers.AutoModelForCausalLM.from_pretrained(olmo)
    before = logits_of(module)
    result = jaxoff_torch.quantize(module, config())
    assert torch.equal(logits_of(module), before)
    assert files_of(result.export(tmp_path / "out")) == files_of(exported)
    assert torch.allclose(logits_of(result.to_module()), logits_of(stock(exported)), atol=1e-4)


def test_a_built_in_family_reads_what_the_engine_makes_of_it(run, folder_of, tmp_path):
    flags = "--bits", 4, "--method", "rtn"
    for engine in ("auto", "torch"):
        code, _, log = run(
            "quantize", folder_of("llama"), tmp_path / engine, *flags, "--engine", engine
        )
        assert (code, "PyTorch code" in log) == (0, engine == "torch")
    own, through_torch = (
        jaxoff.apply(jaxoff.load(tmp_path / x), TOKENS[:2]) for x in ("auto", "torch")
    )
    np.testing.assert_array_equal(own, through_torch)


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        case(
            {"rules": [("*.o_proj", {"bits": 8}), ("*.0.*.q_proj", "skip")]},
            "float32",
            in_ci=True,
        ),
        case({"rules": [("*.experts.*", "skip")]}, "float32", in_ci=True),
        case({"format": "dense", "symmetric": False}, "float32", in_ci=True),
        case({}, "bfloat16", in_ci=True),
        case({"grid": "fp8", "bits": "auto"}, "bfloat16", in_ci=False),
        case(
            {"grid": "mxfp4", "bits": "auto", "rules": [("*.experts.*", "skip")]},
            "bfloat16",
            in_ci=False,
        ),
        case(
            {"grid": "nvfp4", "bits": "auto", "rules": [("*.experts.*", "skip")]},
            "bfloat16",
            in_ci=False,
        ),
        case({"grid": "nf4", "bits": "auto", "format": "dense"}, "float16", in_ci=False),
    ],
)
@pytest.mark.parametrize("in_pieces", [False, True])
def test_transformers_loads_each_kind_of_export(tmp_path, monkeypatch, settings, dtype, in_pieces):
    source = save(tmp_path / "source", "OlmoeForCausalLM", getattr(torch, dtype), **EXPERTS)
    if in_pieces:
        monkeypatch.setattr("jaxoff_torch.engine.fitting._checking_room", lambda *_: 200_000)
    result = jaxoff_torch.quantize(source, config(method="rtn", data=None, **settings))
    loaded = stock(result.export(tmp_path / "out"))
    ours = logits_of(result.to_module(getattr(torch, dtype)))
    change = (logits_of(stock(source)) - ours).norm()
    assert (logits_of(loaded) - ours).norm() < (0.01 if dtype == "float32" else 0.6) * change


def test_what_transformers_would_misread_is_refused_before_the_work(tmp_path, work_root):
    source = save(tmp_path / "source", "OlmoeForCausalLM", **EXPERTS)
    with pytest.raises(JaxoffError, match="cannot be packed on these grids. One symmetric"):
        jaxoff_torch.quantize(source, config(symmetric=False))
    assert not list(work_root.glob("*/block-*"))


@pytest.mark.parametrize("in_pieces", [False, True])
def test_an_export_that_loads_to_other_weights_never_appears(
    olmo, tmp_path, monkeypatch, in_pieces
):
    if in_pieces:
        monkeypatch.setattr("jaxoff_torch.engine.fitting._checking_room", lambda *_: 50_000)
    result = jaxoff_torch.quantize(olmo, config(method="rtn", data=None))
    packed = exporting._packed

    def mixed_up(job, kernels, name, layer, outputs):
        is_last = layer.name == "model.layers.1.mlp.up_proj"
        return packed(job, kernels, name, layer, outputs[::-1] if is_last else outputs)

    monkeypatch.setattr(exporting, "_packed", mixed_up)
    with pytest.raises(JaxoffError, match=r"other values for model\.layers\.1\.mlp\.up_proj"):
        result.export(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("class_name", "targets"),
    [("Olmo2ForCausalLM", ["q_proj", "lm_head"]), ("OpenAIGPTLMHeadModel", ["c_attn"])],
)
def test_an_adapter_merges_to_pefts_logits(run, tmp_path, class_name, targets):
    source = save(tmp_path / "source", class_name)
    settings = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, use_dora=True)
    adapted = peft.get_peft_model(stock(source), settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    code, _, log = run("quantize", tmp_path / "adapter", tmp_path / "out", "--method", "rtn")
    assert code == 0, log
    assert kl_between(stock(tmp_path / "out"), adapted) < 0.02 * kl_between(stock(source), adapted)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--recipe", "Q4_K_M"], "recipe=Q4_K_M needs a built-in family.*Use --bits"),
        (["--recipe", "Q4_K_M", "--recipe", "Q8_0"], "ladder needs a built-in family"),
        (["--format", "gguf"], "'gguf' needs a built-in family.*compressed-tensors"),
        (["--method", "block_ap"], "Block-AP needs a built-in family.*--method solve"),
        (["--average-bits", "3"], "average_bits=3.0 needs a built-in family"),
        (["--recipe", "FP8_DYNAMIC"], "activation_bits=8 needs .*--grid fp8"),
        (["--rule", "*.nothing:skip"], "matches no layer"),
        (["--host-memory", "100MB"], "smallest budget that works"),
    ],
)
def test_what_cannot_work_is_refused_with_what_would(run, olmo, tmp_path, flags, message):
    code, _, log = run("quantize", olmo, tmp_path / "out", *flags)
    assert code == 2
    assert re.search(message, " ".join(log.split()))
    assert not (tmp_path / "out").exists()


def test_without_torch_the_message_gives_the_command(run, olmo, monkeypatch):
    monkeypatch.setattr("jaxoff.jobs.engines.find_spec", lambda name: None)
    code, _, log = run("plan", olmo)
    assert code == 2 and 'pip install "jaxoff[torch]"' in log


def test_no_code_that_a_checkpoint_names_is_run(tmp_path):
    source = save(tmp_path / "source")
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"AutoModelForCausalLM": "own.Model", "AutoConfig": "own.Config"}
    edit_json(source / "config.json", auto_map=own, attn_implementation="nobody/no-kernel")
    with pytest.raises(JaxoffError, match="code of its own.*--ignore-code"):
        jaxoff_torch.quantize(source, config())
    jaxoff_torch.quantize(source, config(ignore_code=True)).export(tmp_path / "out")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "olmo99"}, "neither jaxoff nor transformers"),
        ({"architectures": ["pipeline"]}, "does not have"),
        ({"num_hidden_layers": 3}, r"lacks model\.layers\.2\."),
        ({"intermediate_size": 32}, "but its config asks for"),
        ({"hidden_size": "wide"}, "cannot build"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized with 'awq'"),
    ],
)
def test_a_wrong_config_is_named(tmp_path, change, message):
    edit_json(save(tmp_path) / "config.json", **change)
    with pytest.raises(JaxoffError, match=message):
        jaxoff_torch.quantize(tmp_path, config())


def test_blocks_that_the_config_leaves_out_are_told_of(tmp_path):
    edit_json(save(tmp_path) / "config.json", num_hidden_layers=1)
    with pytest.warns(JaxoffWarning, match=r"model\.layers\.1\..* has no place"):
        jaxoff.plan(tmp_path, config())


def test_broken_and_quantized_weights_are_refused(tmp_path, exported):
    tensors = load_file(path := save(tmp_path) / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = torch.nan
    save_file(tensors, path)
    with pytest.raises(JaxoffError, match="up_proj.weight holds NaN"):
        jaxoff_torch.quantize(tmp_path, config())
    with pytest.raises(JaxoffError, match="quantized already"):
        jaxoff_torch.quantize(exported, config())


def test_a_plan_needs_no_weights(tmp_path):
    source = save(tmp_path, "OlmoeForCausalLM", **EXPERTS)
    with_weights = jaxoff.plan(source, config())
    (source / "model.safetensors").unlink()
    without = jaxoff.plan(source, config())
    assert (without.output_bytes, without.schemes) == (
        with_weights.output_bytes,
        with_weights.schemes,
    )


def test_an_encoder_decoder_is_fitted_on_both_sides(tmp_path):
    module = make("BartForConditionalGeneration", **SEQ2SEQ)
    result = jaxoff_torch.quantize(module, config())
    names = [block.name for block in result.report.blocks]
    assert names == ["model.encoder.layers.0", "model.decoder.layers.0"]
    assert all("output_error" in x for block in result.report.blocks for x in block.layers.values())
    rounded = jaxoff_torch.quantize(module, config(method="rtn"))
    assert result.report.held_out_kl < rounded.report.held_out_kl


def test_an_encoder_is_measured_by_the_cosine_of_its_embeddings(run, tmp_path):
    source = save(tmp_path / "source", "BertModel")
    (text := tmp_path / "text.txt").write_text(TEXT_FILE)
    code, _, log = run("quantize", source, tmp_path / "out")
    assert code == 2 and "cannot write its own calibration text" in log
    flags = "--bits", 3, "--effort", "fast", "--seq-len", 24, "--samples", 32
    assert run("quantize", source, tmp_path / "out", "--data", text, *flags)[0] == 0
    np.save(data := tmp_path / "ids.npy", TOKENS)
    assert "--reference" in run("evaluate", tmp_path / "out", "--data", data)[2]
    _, printed, _ = run(
        "evaluate", tmp_path / "out", "--reference", source, "--data", data, "--json"
    )
    with torch.no_grad():
        embeddings = [
            stock(each, transformers.AutoModel)(torch.tensor(TOKENS)).last_hidden_state.mean(1)
            for each in (tmp_path / "out", source)
        ]
    expected = 1 - float(torch.cosine_similarity(*embeddings).mean())
    assert 1 - json.loads(printed)["cosine"] == pytest.approx(expected, rel=1e-2)
