"""The usual recipes of PEFT in every family. Its own forward pass gives the right answers."""

import re

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

import jaxoff
from jaxoff import JaxoffError
from jaxoff.core import filemap
from jaxoff.formats.loading import load_shapes
from jaxoff_torch import from_torch
from tests.formats.test_adapters import tuned
from tests.formats.test_multimodal import AUTO, TOWERS, save_multimodal
from tests.tiny import (
    FAMILIES,
    TOKENS,
    VOCABULARY,
    WITH_EXPERTS,
    WITHOUT_EXPERTS,
    assert_same_logits,
    auto_class,
    case,
    edit_json,
    inputs_for,
    relative_error,
    save_tiny,
    stock,
    torch_logits,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:peft", "ignore::RuntimeWarning:peft", "error::jaxoff.JaxoffWarning"
)
NEW = [VOCABULARY, VOCABULARY + 1]
LINEAR = (torch.nn.Linear, Conv1D)
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
EVERY_FAMILY = (*FAMILIES, "qwen2", "qwen3", *WITHOUT_EXPERTS, *WITH_EXPERTS, *TOWERS)


def open_base(folder, family, **overrides):
    if family in TOWERS:
        return stock(save_multimodal(folder, family), AUTO)
    return stock(save_tiny(folder, family, **overrides), auto_class(family))


def check_merge(tmp_path, model, family, tolerance=1e-4, **options):
    """The saved adapter, the model in memory and an export all give PEFT's logits."""
    inputs = inputs_for(family)
    if len(model.get_input_embeddings().weight) > VOCABULARY:
        inputs["input_ids"] = np.hstack([inputs["input_ids"][:, 2:], [NEW, NEW]])
    expected = torch_logits(model, **inputs)
    model.save_pretrained(tmp_path / "adapter", **options)
    params = jaxoff.load(tmp_path / "adapter")
    assert load_shapes(tmp_path / "adapter").nbytes == params.nbytes
    for each, name in ((params, "saved"), (from_torch(model), "in memory")):
        auto = AUTO if family in TOWERS else auto_class(family)
        exported = stock(jaxoff.export(each, tmp_path / name), auto)
        assert relative_error(torch_logits(exported, **inputs), expected) < tolerance, name
    return params


def with_new_tokens(model):
    model.resize_token_embeddings(VOCABULARY + 2)
    for name, weight in model.named_parameters():
        # PEFT never saves this table, so the noise that its new rows start with would be lost.
        if name.endswith("embed_tokens_per_layer.weight"):
            weight.data[VOCABULARY:] = weight.data[:VOCABULARY].mean(0)
    return model


def modules_like(model, *kinds):
    return [name for name, module in model.named_modules() if type(module) in kinds]


def table_recipe(model, recipe):
    """The settings by the names that this family has."""
    names = {module: name for name, module in model.named_modules()}
    table = names[model.get_input_embeddings()].rpartition(".")[2]
    linear = [name for name in modules_like(model, *LINEAR) if name != "lm_head"]
    return {"target_modules": linear[-1:]} | {
        "both saved": {"modules_to_save": [table, "lm_head"]},
        "table saved": {"modules_to_save": [table]},
        "head saved": {"modules_to_save": ["lm_head"]},
        "saved and kept tied": {"modules_to_save": [table], "ensure_weight_tying": True},
        "tokens": {"trainable_token_indices": [5, *NEW]},
        "tokens by name": {"trainable_token_indices": {table: [5, *NEW]}},
        "tokens of both": {"trainable_token_indices": {table: NEW, "lm_head": [7, *NEW]}},
        "tokens of the head": {"trainable_token_indices": {"lm_head": NEW}},
        "lora on both": {"target_modules": [table, "lm_head"]},
        "lora on the table": {"target_modules": [table]},
        "lora kept tied": {"target_modules": [table], "ensure_weight_tying": True},
        "dora on both": {"target_modules": [table, "lm_head"], "use_dora": True},
    }[recipe]


TABLE_RECIPES = (
    "both saved",
    "table saved",
    "head saved",
    "saved and kept tied",
    "tokens",
    "tokens by name",
    "tokens of both",
    "tokens of the head",
    "lora on both",
    "lora on the table",
    "lora kept tied",
    "dora on both",
)


@pytest.mark.parametrize(
    ("recipe", "is_tied"),
    [
        case(recipe, is_tied, in_ci=is_tied or recipe == "both saved")
        for recipe in TABLE_RECIPES
        for is_tied in (True, False)
    ],
)
def test_added_tokens(tmp_path, monkeypatch, recipe, is_tied):
    monkeypatch.setattr(filemap, "_PIECE_BYTES", 5000)  # so that each table is merged in several
    model = with_new_tokens(open_base(tmp_path / "base", "llama", tie_word_embeddings=is_tied))
    params = check_merge(tmp_path, tuned(model, **table_recipe(model, recipe)), "llama")
    stays_tied = is_tied and recipe in ("saved and kept tied", "tokens", "tokens by name")
    assert ("lm_head" not in params) == stays_tied


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        case(family, recipe, in_ci=(family, recipe) == ("gemma4", "tokens"))
        for family in EVERY_FAMILY
        for recipe in ("both saved", "tokens", "lora on both")
        if family not in ("llama", "t5")
    ],
)
def test_added_tokens_in_every_family(tmp_path, family, recipe):
    model = with_new_tokens(open_base(tmp_path / "base", family))
    check_merge(tmp_path, tuned(model, **table_recipe(model, recipe)), family)


@pytest.mark.parametrize("recipe", ["both saved", "tokens", "lora on both"])
def test_t5s_tables_come_apart_and_are_refused(tmp_path, recipe):
    model = with_new_tokens(open_base(tmp_path / "base", "t5"))
    tuned(model, **table_recipe(model, recipe)).save_pretrained(tmp_path / "adapter")
    with pytest.raises(JaxoffError, match="adapts shared, and a model with separate tables"):
        jaxoff.load(tmp_path / "adapter")


@pytest.mark.parametrize("is_tied", [True, False])
def test_new_tokens_without_the_tables(tmp_path, is_tied):
    model = with_new_tokens(open_base(tmp_path / "base", "llama", tie_word_embeddings=is_tied))
    model = tuned(model, trainable_token_indices=NEW)
    check_merge(tmp_path, model, "llama", save_embedding_layers=False)
    edit_json(tmp_path / "adapter" / "adapter_config.json", trainable_token_indices=[5, 10**9])
    with pytest.raises(JaxoffError, match="trains the token 1000000000.*save_embedding_layers"):
        jaxoff.load(tmp_path / "adapter")


def test_a_table_that_was_cut_to_its_tokenizer(tmp_path):
    model = open_base(tmp_path / "base", "llama", vocab_size=VOCABULARY + 8)
    model.resize_token_embeddings(VOCABULARY)
    params = check_merge(tmp_path, tuned(model, target_modules=["embed_tokens"]), "llama")
    assert params.config["vocab_size"] == VOCABULARY


LAYER_RECIPES = {
    "all linear": {"use_rslora": True, "bias": "all"},
    "dora": {"use_dora": True},
}


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        case(family, recipe, in_ci=(family, recipe) == ("gpt_oss", "all linear"))
        for family in EVERY_FAMILY
        for recipe in LAYER_RECIPES
    ],
)
def test_layers_in_every_family(tmp_path, family, recipe):
    model = open_base(tmp_path / "base", family)
    settings = LAYER_RECIPES[recipe]
    if recipe == "dora":
        # In some families "all-linear" takes in the experts, for which PEFT has no DoRA.
        settings = settings | {"target_modules": modules_like(model, *LINEAR)}
    check_merge(tmp_path, tuned(model, **settings), family)


@pytest.mark.parametrize(
    "family", [case(family, in_ci=family == "qwen3_5_moe_text") for family in EVERY_FAMILY]
)
def test_whole_blocks_that_were_saved(tmp_path, family):
    model = open_base(tmp_path / "base", family)
    names = [name for name, _ in model.named_modules()]
    saved = [name for name in names if re.search(r"(layers|\.h)\.\d\.\w+$", name)]
    if family == "t5":
        saved = ["DenseReluDense", "layer_norm"]
    check_merge(tmp_path, tuned(model, target_modules=["lm_head"], modules_to_save=saved), family)


EXPERT_RECIPES = {
    "both": {"target_parameters": STACKS},
    "first": {"target_parameters": STACKS[:1], "use_rslora": True},
    "second": {"target_parameters": STACKS[1:]},
    "patterns": {
        "target_parameters": [STACKS[0], "1.mlp.experts.down_proj", "gate.weight", "router.weight"],
        "rank_pattern": {STACKS[0]: 2, "gate.weight": 3},
        "alpha_pattern": {STACKS[1]: 3, "router.weight": 5},
    },
}


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        case(family, recipe, in_ci=family in ("mixtral", "gpt_oss") and recipe == "patterns")
        for family in (*WITH_EXPERTS, "qwen3_5_moe")
        for recipe in EXPERT_RECIPES
    ],
)
def test_routed_experts(tmp_path, family, recipe):
    model = open_base(tmp_path / "base", family)
    check_merge(tmp_path, tuned(model, target_modules=["o_proj"], **EXPERT_RECIPES[recipe]), family)


@pytest.mark.parametrize("family", ["llama", case("gpt2", in_ci=False)])
def test_a_plain_layer_as_a_parameter(tmp_path, family):
    model = open_base(tmp_path / "base", family)
    parameters = ["q_proj.weight", "up_proj.weight", "c_proj.weight"]
    check_merge(tmp_path, tuned(model, target_modules=[], target_parameters=parameters), family)


@pytest.mark.parametrize(
    ("stacks", "version"), [(STACKS, "0.22.0"), (STACKS[:1], "0.19.0"), (STACKS[:1], None)]
)
def test_stacks_as_earlier_versions_of_peft_lay_them(tmp_path, stacks, version):
    """They have A on the side of the outputs. The first stack of this model is square."""
    model = tuned(
        open_base(tmp_path / "base", "mixtral"), target_modules=[], target_parameters=stacks
    )
    model.save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    tensors = load_file(path)
    earlier = {}
    for name in (name for name in tensors if "lora_A" in name):
        partner = name.replace("lora_A", "lora_B")
        earlier[name] = (
            tensors[partner].unflatten(1, (4, 4)).permute(2, 1, 0).flatten(0, 1).contiguous()
        )
        earlier[partner] = (
            tensors[name].unflatten(0, (4, 4)).permute(2, 1, 0).flatten(1).contiguous()
        )
    save_file(earlier, path)
    edit_json(tmp_path / "adapter" / "adapter_config.json", peft_version=version)
    assert_same_logits(jaxoff.load(tmp_path / "adapter"), model)


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("mixtral", ("w1", "w3", "w2")),
        case("qwen3_moe", ("gate_proj", "up_proj", "down_proj"), in_ci=False),
    ],
)
def test_experts_that_were_modules_as_in_transformers_4(tmp_path, folder_of, family, layers):
    peft.LoraConfig(r=4, lora_alpha=6, target_modules=list(layers)).save_pretrained(tmp_path)
    chain = jaxoff.load(folder_of(family)).chain
    torch.manual_seed(0)
    tensors = {}
    for layer in (layer for layer in chain.layers if layer.endswith(layers)):
        rows, columns = chain.shapes[f"{layer}.kernel"]
        tensors[f"base_model.model.{layer}.lora_A.weight"] = 0.1 * torch.randn(4, rows)
        tensors[f"base_model.model.{layer}.lora_B.weight"] = 0.1 * torch.randn(columns, 4)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    model = peft.PeftModel.from_pretrained(stock(folder_of(family)), tmp_path)
    assert_same_logits(jaxoff.load(folder_of(family), adapter=tmp_path), model)


def test_a_bf16_adapter_in_a_pickle_from_a_compiled_model(tmp_path, folder_of):
    model = tuned(stock(folder_of("llama")), modules_to_save=["lm_head"])
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    peft.set_peft_model_state_dict(model, dict(tensors))
    (tmp_path / "adapter_model.safetensors").unlink()
    compiled = {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()}
    torch.save(compiled, tmp_path / "adapter_model.bin")
    assert_same_logits(jaxoff.load(tmp_path), model)


def test_a_parameter_that_cannot_be_merged_is_refused(tmp_path):
    model = open_base(tmp_path / "base", "gpt_oss")
    parameters = [*STACKS, "experts.down_proj_bias"]
    tuned(model, target_modules=[], target_parameters=parameters).save_pretrained(tmp_path / "a")
    with pytest.raises(JaxoffError, match=r"model.layers.0.mlp.experts"):
        jaxoff.load(tmp_path / "a")


@pytest.mark.parametrize("use_dora", [False, case(True, in_ci=False)])
@pytest.mark.parametrize("kind", [case(kind, in_ci=kind == "gemma3") for kind in TOWERS])
def test_every_tower_is_merged(tmp_path, kind, use_dora):
    model = open_base(tmp_path / "base", kind)
    layers = modules_like(model, *LINEAR, torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.Embedding)
    layers = [name for name in layers if "embed_tokens" not in name and name != "lm_head"]
    saved = ["multi_modal_projector", "embed_vision", "merger"]
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model = tuned(model, target_modules=layers, modules_to_save=saved, use_dora=use_dora)
    check_merge(tmp_path, model, kind)
    expected = model.merge_and_unload().state_dict()
    for folder in ("saved", "in memory"):
        for name, tensor in stock(tmp_path / folder, AUTO).state_dict().items():
            torch.testing.assert_close(tensor, expected[name], msg=name)
    changed = [name for name in before if not torch.equal(before[name], expected[name])]
    assert len([name for name in changed if "language_model" not in name]) > 5


def test_the_towers_of_a_published_checkpoint_have_other_names(tmp_path):
    source = save_multimodal(tmp_path / "base", "gemma3")
    model = tuned(stock(source, AUTO), target_modules=["q_proj"])
    model.save_pretrained(tmp_path / "adapter")
    published = {
        name.replace("vision_tower.", "vision_tower.vision_model."): tensor.clone()
        for name, tensor in load_file(source / "model.safetensors").items()
    }
    save_file(published, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "model.safetensors").replace(source / "model.safetensors")
    merged = stock(jaxoff.export(jaxoff.load(tmp_path / "adapter"), tmp_path / "out"), AUTO)
    torch.testing.assert_close(merged.state_dict(), model.merge_and_unload().state_dict())


def test_an_adapter_on_the_text_class_of_a_multimodal_checkpoint(tmp_path):
    source = save_multimodal(tmp_path / "base", "qwen3_5")
    model = tuned(stock(source), modules_to_save=["embed_tokens"], task_type="CAUSAL_LM")
    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(jaxoff.load(tmp_path / "adapter"), model, input_ids=TOKENS[:2, :12])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_broken_adapter_is_refused_by_the_tensors_name(run, tmp_path, folder_of, value):
    model = tuned(stock(folder_of("llama")))
    name = "base_model.model.model.layers.1.mlp.up_proj.lora_B"
    model.get_submodule(name)["default"].weight.data[3, 1] = value
    model.save_pretrained(tmp_path / "adapter")
    code, _, message = run("export", tmp_path / "adapter", tmp_path / "out")
    assert code == 2
    assert f"NaN or infinity in {name}.weight" in message
    assert not (tmp_path / "out").exists()
    with pytest.raises(JaxoffError, match=name):
        from_torch(model)
