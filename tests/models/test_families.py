"""Each family beside transformers, on a tiny model with unusual options."""

import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import jaxoff
import jaxoff_torch
from jaxoff import JaxoffError
from jaxoff.formats.registry import formats_for
from jaxoff.models.families import FAMILIES, architecture_for
from jaxoff.models.family import Family
from jaxoff.models.names import flatten
from tests.tiny import (
    TOKENS,
    WITH_EXPERTS,
    WITHOUT_EXPERTS,
    assert_same_leaves,
    assert_same_logits,
    batch_for,
    case,
    rounded,
    save_tiny,
    stock,
    tiny_config,
)

every_family = pytest.mark.parametrize("family", [*WITHOUT_EXPERTS, *WITH_EXPERTS])
UNPACKED_IN_TRANSFORMERS = ("granitemoe", "gemma4_text:experts", "gpt_oss")
# Each has a cache, a window or a use of positions that no other has.
DECODED_IN_CI = (
    "gemma2",
    "gemma4_text",
    "phi3",
    "gpt_neox",
    "ministral3",
    "deepseek_v3",
    "qwen3_5_moe_text",
    "gpt_oss",
)
# Gradients come from the forward pass, which the test of exports checks for every family. These
# add what the backward walk must carry: entries of the flow, a recurrence and routed experts.
DIFFERENTIATED_IN_CI = ("gemma4_text", "gpt_neox", "qwen3_5_moe_text")


def every_family_with(in_ci):
    families = (*WITHOUT_EXPERTS, *WITH_EXPERTS)
    return pytest.mark.parametrize("family", [case(each, in_ci=each in in_ci) for each in families])


@every_family_with(DECODED_IN_CI)
def test_the_greedy_continuation_is_pytorchs(folder_of, family):
    params = jaxoff.load(folder_of(family))
    prompts = TOKENS[:2, :6]
    mask = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    options = {"attention_mask": mask, "max_new_tokens": 6, "eos_token_id": None}
    expected = stock(folder_of(family)).generate(torch.tensor(prompts), **options)[:, 6:].tolist()
    written = jaxoff.generate(params, [prompts[0], prompts[1, 2:]], max_new_tokens=6)
    for own, row in zip(written, expected, strict=True):
        assert len(own) > 0
        assert list(own) == row[: len(own)]


@every_family_with(DIFFERENTIATED_IN_CI)
def test_logits_and_gradients_are_pytorchs(folder_of, family):
    params = jaxoff.load(folder_of(family))
    model = stock(folder_of(family))
    batch = batch_for(family)
    assert_same_logits(params, model)

    model(**{name: torch.tensor(value) for name, value in batch.items()}).loss.backward()
    for weight in model.parameters():
        weight.data = weight.grad
    gradients = flatten(jaxoff.loss_and_grads(params, batch)[1])
    for name, gradient in flatten(jaxoff_torch.from_torch(model)).items():
        if name.endswith(("correction_bias", "layer_scalar")):  # buffers, in PyTorch
            continue
        # Some are 0 but for rounding, such as that of a key's bias where no RoPE turns it.
        assert np.abs(gradients[name] - gradient).max() < 1e-4 * np.abs(gradient).max() + 1e-7, name


@every_family
def test_the_export_gives_the_quantized_logits(tmp_path, folder_of, family):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jaxoff.JaxoffWarning)
        result = rounded(jaxoff.load(folder_of(family)), bits=4, group_size=32)
    format = "dense" if family in UNPACKED_IN_TRANSFORMERS else "auto"
    folder = jaxoff.export(result, tmp_path, format)
    is_packed = "quantization_config" in json.loads((folder / "config.json").read_text())
    is_said = any("export will need a format" in str(each.message) for each in caught)
    assert is_packed != is_said == (family in UNPACKED_IN_TRANSFORMERS)
    for model in (stock(folder), jaxoff_torch.load(folder), jaxoff_torch.to_torch(result)):
        model.set_attn_implementation("eager")
        assert_same_logits(result, model)
    if is_packed:
        assert_same_leaves(jaxoff.load(folder), result)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        (
            "gemma2",
            {
                "attn_logit_softcapping": None,
                "final_logit_softcapping": None,
                "attention_bias": True,
            },
        ),
        (
            "gemma2",
            {"layer_types": ["full_attention", "sliding_attention"], "tie_word_embeddings": False},
        ),
        ("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 1, "sliding_window": 5}),
        (
            "qwen3_5_text",
            {
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": 50.0,
                    "partial_rotary_factor": 0.5,
                }
            },
        ),
        (
            "gpt_neox",
            {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True},
        ),
        (
            "qwen3_moe",
            {
                "norm_topk_prob": True,
                "mlp_only_layers": [],
                "decoder_sparse_step": 2,
                "use_sliding_window": True,
                "sliding_window": 5,
            },
        ),
        (
            "deepseek_v3",
            {"q_lora_rank": None, "rope_interleave": False, "n_group": 1, "topk_group": 1},
        ),
    ],
)
def test_other_options(tmp_path, family, overrides):
    assert_same_logits(jaxoff.load(save_tiny(tmp_path, family, **overrides)), stock(tmp_path))


_OLDER_ROPE = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 300.0}


@pytest.mark.parametrize(
    ("family", "older"),
    [
        *((family, {}) for family in (*WITHOUT_EXPERTS, *WITH_EXPERTS)),
        ("gemma3_text", _OLDER_ROPE | {"rope_local_base_freq": 70.0, "sliding_window_pattern": 2}),
        ("olmo3", _OLDER_ROPE),
        ("gpt_oss", _OLDER_ROPE),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 70}),
        (
            "phi3",
            {
                "rope_scaling": {
                    "type": "su",
                    "short_factor": [2.0] * 48,
                    "long_factor": [3.0] * 48,
                },
                "original_max_position_embeddings": 2048,
            },
        ),
        (
            "gemma4_text",
            {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 64},
        ),
        ("qwen3_5_text", {"full_attention_interval": 3}),
    ],
)
def test_a_config_means_what_transformers_makes_of_it(family, older):
    """With only the sizes that have no default here, and with the keys that
    published models have.
    """
    import transformers

    model_type = family.partition(":")[0]
    full = transformers.AutoConfig.for_model(
        model_type, **json.loads(json.dumps(older))
    ).to_json_string(use_diff=False)
    full, sizes = (
        json.loads(full),
        (
            "vocab_size",
            "hidden_size",
            "intermediate_size",
            "num_attention_heads",
            "num_hidden_layers",
        ),
    )
    given = {key: full[key] for key in ("model_type", *sizes) if key in full} | older
    if family == "ministral3":
        given["rope_parameters"] = full["rope_parameters"]
    ours, theirs = architecture_for(given), architecture_for(full)
    assert [stage.blueprint for stage in ours.chain.stages] == [
        stage.blueprint for stage in theirs.chain.stages
    ]
    assert (ours.head.tied, ours.head.logit_cap, ours.positions.trained) == (
        theirs.head.tied,
        theirs.head.logit_cap,
        theirs.positions.trained,
    )


def test_linear_attention_over_several_chunks(folder_of):
    family = "qwen3_5_text"
    ids = np.random.default_rng(2).integers(3, 128, (1, 150))
    params, model = jaxoff.load(folder_of(family)), stock(folder_of(family))
    assert_same_logits(
        jaxoff.Params(params, params.config | {"max_position_embeddings": 150}),
        model,
        input_ids=ids,
    )


@every_family
def test_a_cut_block_gives_each_weight_to_one_piece(family):
    architecture = architecture_for(tiny_config(family).to_dict())
    for block in (block for block in architecture.chain.blocks if block.stacks):
        assert sorted(name for piece in block.in_banks(2) for name in piece.leaves) == sorted(
            block.leaves
        )
    assert bool(architecture.chain.experts) == (family in WITH_EXPERTS)


def test_every_class_that_is_named_is_transformers():
    import transformers

    for family in FAMILIES.values():
        names = (
            [family.class_names().name_of(each) for each in family.other_classes]
            if issubclass(family, Family)
            else []
        )
        assert [
            name for name in (family.torch_class, *names) if not hasattr(transformers, name)
        ] == []


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"model_type": "qwen4"}, "'qwen4' is not built in. Those are: deepseek_v3, "),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (
            "gemma4_text",
            {"per_layer_config": {"1": {"intermediate_size": 8}}},
            "intermediate_size in per_layer_config",
        ),
        ("gemma4_text", {"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ("gemma4_text", {"vocab_size_per_layer_input": 64}, "vocab_size_per_layer_input"),
        ("olmo3", {"layer_types": ["chunked_attention"] * 2}, "'chunked_attention' in layer_types"),
        ("qwen3_5_text", {"is_causal": False}, "is_causal"),
        ("deepseek_v3", {"n_group": 3}, "2 of 3 groups"),
        ("deepseek_v3", {"num_experts_per_tok": 5}, "5 experts, of only 4"),
        ("granite", {"attention_multiplier": 0}, "attention_multiplier=0"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(family, changes, message):
    with pytest.raises(JaxoffError, match=message):
        architecture_for(tiny_config(family).to_dict() | changes)


@pytest.mark.parametrize("family", ["gemma2", "granite", "smollm3", "mixtral"])
@pytest.mark.parametrize("format", ["gptq", "flax"])
def test_the_formats_of_other_families_refuse_them(folder_of, family, format):
    with pytest.raises(JaxoffError, match=f"a {family} model"):
        rounded(jaxoff.load(folder_of(family)), format=format)


def test_no_code_outside_the_families_goes_by_their_names():
    root = Path(jaxoff.__file__).parent
    names = "|".join(FAMILIES)
    naming = {
        path.relative_to(root).parent.as_posix()
        for path in root.rglob("*.py")
        if re.search(rf'(model_type|name)s? (=|==|!=|in|not in) \(?"({names})"', path.read_text())
    }
    assert naming == {"models/families"}
    mentioning = {
        path.relative_to(root).parts[0]
        for path in root.rglob("*.py")
        if re.search(r"(?i)gemma|mixtral|qwen3_|deepseek|granite|\bt5", path.read_text())
    }
    assert mentioning <= {"models", "formats"}


def test_a_family_inherits_neither_the_loaders_nor_the_gguf_file_of_its_base():
    class Relative(FAMILIES["llama"]):
        model_type = "relative"

    relative = Relative(tiny_config("llama").to_dict(), own_head=False).architecture()
    assert [each.name for each in formats_for(relative)] == [
        "dense",
        "compressed-tensors",
        "bitsandbytes",
    ]
