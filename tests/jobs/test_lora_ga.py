import numpy as np
import peft
import pytest
import torch

import jaxoff
from jaxoff import Config, JaxoffError
from jaxoff_torch import from_torch
from tests.formats.test_gguf import model_of
from tests.tiny import (
    EXHAUSTIVE,
    FAMILIES,
    TOKENS,
    assert_same_logits,
    auto_class,
    config,
    inputs_for,
    relative_error,
    tiny_model,
    torch_logits,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def with_peft(folder, family):
    base = auto_class(family).from_pretrained(folder / "base", attn_implementation="eager")
    return peft.PeftModel.from_pretrained(base, folder)


@pytest.mark.parametrize("family", [*FAMILIES, "mixtral", "deepseek_v3"])
def test_peft_loads_it_and_gives_the_original_logits(tmp_path, folder_of, family):
    params = jaxoff.load(folder_of(family))
    result = jaxoff.lora_ga(params, Config(data=TOKENS), rank=4)
    assert_same_logits(params, with_peft(result.save(tmp_path), family))
    inputs = inputs_for(family)
    assert relative_error(jaxoff.apply(result.base, **inputs), jaxoff.apply(params, **inputs)) > 0.1


def test_a_width_for_a_dense_base_is_refused(llama):
    with pytest.raises(JaxoffError, match="--quantize-base"):
        jaxoff.lora_ga(llama, Config(bits=4, data=TOKENS))


def test_an_adapter_for_an_expert_is_refused(folder_of):
    with pytest.raises(JaxoffError, match="experts.0.w2, an expert's layer"):
        jaxoff.lora_ga(
            jaxoff.load(folder_of("mixtral")), Config(data=TOKENS), targets=["*.q_proj", "*.w2"]
        )


def test_its_subspaces_are_pefts(llama):
    from peft.tuners.lora import preprocess_loraga

    model, ids = tiny_model("llama"), torch.tensor(TOKENS)
    settings = peft.LoraConfig(
        r=4, target_modules=["q_proj", "down_proj"], init_lora_weights="lora_ga"
    )
    settings.lora_ga_config = peft.LoraGAConfig(direction="ArB2r")
    preprocess_loraga(model, settings, lambda: model(ids, labels=ids).loss.backward())
    theirs = peft.get_peft_model(model, settings).base_model.model
    adapters = jaxoff.lora_ga(
        llama, Config(data=TOKENS), rank=4, targets=["*.q_proj", "*.down_proj"]
    ).adapters
    assert len(adapters) == 4
    for layer, (a, b) in adapters.items():
        module = theirs.get_submodule(layer)
        for ours, other in (
            (a, module.lora_A.default.weight.T),
            (b.T, module.lora_B.default.weight),
        ):
            cosines = np.linalg.svd(
                np.linalg.qr(ours)[0].T @ np.linalg.qr(other.detach().numpy())[0]
            )[1]
            assert cosines.min() > 0.99, layer


def test_a_quantized_base_is_fitted_with_the_adapters_in_place(tmp_path):
    params = from_torch(tiny_model("llama"))

    def error(method):
        result = jaxoff.lora_ga(
            params, config(bits=6, method=method), rank=4, gamma=64, quantize_base=True
        )
        logits = torch_logits(with_peft(result.save(tmp_path / method), "llama"), input_ids=TOKENS)
        return np.std(logits - jaxoff.apply(params, TOKENS)) / np.std(logits)

    assert max(error("solve"), error("block_ap")) < 0.9 * error("rtn") < 0.3


@pytest.mark.parametrize(
    "grid",
    [
        "nf4",
        *(pytest.param(name, marks=EXHAUSTIVE) for name in ("iq4_nl", "fp8", "nvfp4", "mxfp4")),
    ],
)
def test_peft_trains_on_a_base_of_a_named_grid(tmp_path, grid):
    llama = model_of(intermediate_size=128)
    result = jaxoff.lora_ga(
        llama, Config(grid=grid, method="rtn", data=TOKENS), rank=4, gamma=64, quantize_base=True
    )
    base = auto_class("llama").from_pretrained(result.save(tmp_path) / "base")
    model, ids = (
        peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True),
        torch.tensor(TOKENS),
    )
    output, exact = model(ids, labels=ids), jaxoff.apply(llama, TOKENS)
    output.loss.backward()
    assert np.std(output.logits.detach().float().numpy() - exact) < 0.6 * np.std(exact)
    assert all(each.grad.any() for each in model.parameters() if each.requires_grad)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 17}, "from 1 to 16"),
        ({"targets": "*.wq"}, "matches nothing"),
        ({"gamma": 0}, "gamma is 0"),
    ],
)
def test_bad_settings(llama, options, message):
    with pytest.raises(JaxoffError, match=message):
        jaxoff.lora_ga(llama, Config(data=TOKENS), **options)
