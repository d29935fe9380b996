import copy

import peft
import pytest
import torch

import jaxoff
import jaxoff_torch
from tests.tiny import EXHAUSTIVE, TOKENS, assert_same_logits, relative_error, rounded, torch_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = torch.tensor(TOKENS[:4])


def wrapped(model, **settings):
    torch.manual_seed(0)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, **{"target_modules": "all-linear"} | settings)
    )


def train(model):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(4):
        (loss := model(input_ids=IDS, labels=IDS).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.fixture
def export(tmp_path, llama):
    return jaxoff.export(rounded(llama, bits=4), tmp_path / "base")


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("llama", "auto"),
        *(pytest.param(*each, marks=EXHAUSTIVE) for each in (("gpt2", "gptq"), ("t5", "auto"))),
    ],
)
def test_peft_trains_as_on_the_dense_layers_and_its_adapter_loads_again(
    tmp_path, folder_of, family, format
):
    params = rounded(jaxoff.load(folder_of(family)), bits=4, format=format)
    folder = jaxoff.export(params, tmp_path / "base", format)
    model, dense = (
        wrapped(jaxoff_torch.load(folder)).eval(),
        wrapped(jaxoff_torch.to_torch(params)).eval(),
    )
    losses = train(model)
    assert losses == pytest.approx(train(dense), rel=1e-4)
    assert losses[-1] < losses[0] - 0.004

    model.save_pretrained(tmp_path / "adapter")
    # Which finds the base by the name in the adapter's config.
    merged = jaxoff.load(tmp_path / "adapter")
    assert_same_logits(merged, model)
    assert_same_logits(
        merged, peft.PeftModel.from_pretrained(jaxoff_torch.load(folder), tmp_path / "adapter")
    )


def test_the_backward_pass_keeps_no_dense_matrix(export):
    model, kept = wrapped(jaxoff_torch.load(export)), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: kept.append(sorted(x.shape)) or x, lambda x: x
    ):
        model(input_ids=IDS[:1], labels=IDS[:1])
    assert [4, 96] in kept  # an adapter's factor
    assert [64, 96] not in kept


def test_it_trains_in_bf16_with_gradient_checkpointing(export):
    model = jaxoff_torch.load(export, dtype=torch.bfloat16)
    model.gradient_checkpointing_enable()
    losses = train(wrapped(model, task_type="CAUSAL_LM").train())
    assert losses[-1] < losses[0] - 0.02


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_is_refused_and_changes_nothing(export, safe_merge):
    model = wrapped(jaxoff_torch.load(export), init_lora_weights=False)
    before = torch_logits(model, input_ids=TOKENS)
    for merge in (model.merge_and_unload, model.merge_adapter):
        with pytest.raises(jaxoff.JaxoffError, match="jaxoff export ADAPTER OUT"):
            merge(safe_merge=safe_merge)
    with pytest.raises(jaxoff.JaxoffError, match="quantized already"):
        jaxoff_torch.from_torch(model)
    assert relative_error(torch_logits(copy.deepcopy(model), input_ids=TOKENS), before) == 0
    assert_same_logits(jaxoff.load(export), model.unload())


@pytest.mark.parametrize(
    "settings", [{"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}, {"use_dora": True}]
)
def test_variants_that_need_the_dense_weights_are_refused(export, settings):
    with pytest.raises((jaxoff.JaxoffError, TypeError), match="(?i)packed|int32|under float32"):
        wrapped(jaxoff_torch.load(export), **settings)
