"""The line that the command prints and the one in the card are run as they stand."""

import re
import warnings
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import transformers

import jaxoff
from jaxoff.cli.export import write_model
from tests.formats.test_multimodal import TOWERS, save_multimodal
from tests.models.test_other_classes import add_pooling, output_of, saved
from tests.tiny import (
    WITH_EXPERTS,
    WITHOUT_EXPERTS,
    case,
    inputs_for,
    relative_error,
    rounded,
    save_tiny,
    torch_logits,
)

CT = "compressed-tensors"
ASYMMETRIC = {"bits": 4, "symmetric": False}
MIXED = {"rules": [("*.layers.1.*", {"bits": 8})]}
SETTINGS = {
    "4": {"bits": 4},
    "asymmetric": ASYMMETRIC,
    "mixed": {"bits": 4} | MIXED,
    "mixed-asymmetric": ASYMMETRIC | MIXED,
    "skipped": {"bits": 4, "rules": [("*.layers.0.*", "skip")]},
    "skipped-asymmetric": ASYMMETRIC | {"rules": [("*.layers.0.*", "skip")]},
    "fp8": {"grid": "fp8"},
    "FP8_DYNAMIC": {"grid": "fp8", "activation_bits": 8},
    "nvfp4": {"grid": "nvfp4"},
    "mxfp4": {"grid": "mxfp4"},
    "nf4": {"grid": "nf4"},
    "2": {"bits": 2},
    "3": {"bits": 3},
    "8": {"bits": 8},
}
_COMPRESSED = list(SETTINGS)[:10]
IN_CI = [
    ("mixtral", CT, "nvfp4"),
    ("granitemoe", CT, "4"),
    ("llama", CT, "mixed-asymmetric"),
    ("gpt2", "gptq", "asymmetric"),
]
CASES = [
    *((family, CT, name) for family in ("llama", "mixtral", "qwen3_moe") for name in _COMPRESSED),
    *((family, CT, "4") for family in (*WITHOUT_EXPERTS, *WITH_EXPERTS, *TOWERS)),
    *(("t5", CT, name) for name in ("4", "asymmetric")),
    *(
        (family, "gptq", name)
        for family in ("llama", "gpt2")
        for name in ("2", "3", "4", "8", "asymmetric")
    ),
    *((family, "gptq", "4") for family in ("mistral", "qwen2", "qwen3")),
    *((family, "dense", "4") for family in ("llama", "gpt2", "t5", "gpt_oss", "granitemoe")),
    ("llama", "bitsandbytes", "nf4"),
    ("gpt2", "bitsandbytes", "nf4"),
]


def run_line(line):
    names = {name: getattr(transformers, name) for name in re.findall(r"Auto\w+", line)}
    if "SentenceTransformer" in line:
        from sentence_transformers import SentenceTransformer

        names["SentenceTransformer"] = SentenceTransformer
    if line.startswith("model = "):
        exec(line, names)
        return names["model"]
    return eval(line, names | {"jaxoff": jaxoff})


def model_by_the_lines(params, out, format):
    """The card's line is the printed one, but that it starts from the export's parent."""
    with warnings.catch_warnings(action="ignore"), chdir(out.parent):
        printed = write_model(params, Path(out.name), format, overwrite=False)[1]["load it"]
        card = (out / "README.md").read_text()
        assert f"```\n{printed}\n```" in card
        assert ("library_name: jaxoff" in card) == printed.startswith("jaxoff.")
        return run_line(printed)


def logits_of(model, inputs):
    if isinstance(model, jaxoff.Params):
        return jaxoff.apply(model, **inputs)
    return torch_logits(model, **inputs)


@pytest.mark.parametrize(
    ("family", "format", "settings"),
    [
        case(*each, in_ci=each in IN_CI)
        for each in dict.fromkeys(CASES)
        if each[:2] != ("gpt_oss", CT)
    ],
)
def test_the_line_gives_the_quantized_logits(tmp_path, folder_of, family, format, settings):
    if family in TOWERS:
        source = save_multimodal(tmp_path / "source", family)
    elif settings == "nf4" and family == "llama":
        source = save_tiny(tmp_path / "source", family, intermediate_size=64)
    else:
        source = folder_of(family)
    with warnings.catch_warnings(action="ignore"):
        params = rounded(jaxoff.load(source), format=format, **SETTINGS[settings])
    model = model_by_the_lines(params, tmp_path / "out", format)
    inputs = inputs_for(family)
    error = relative_error(logits_of(model, inputs), jaxoff.apply(params, **inputs))
    assert error < tolerance(format, settings)


def tolerance(format, settings):
    """transformers computes FP4 in bfloat16, as bitsandbytes does NF4 on a CPU that has it.

    auto-round computes in float16.
    """
    if settings.endswith(("fp4", "nf4")):
        return 2e-2
    if format == "gptq":
        return 3e-3
    return 1e-4


@pytest.mark.parametrize(
    ("name", "format"),
    [
        case(name, format, in_ci=False)
        for name in ("LlamaModel", "LlamaForSequenceClassification", "LlamaForTokenClassification")
        for format in (CT, "gptq", "dense")
    ],
)
def test_the_line_gives_the_outputs_of_other_classes(tmp_path, name, format):
    saved(tmp_path / "source", "llama", name)
    params = rounded(jaxoff.load(tmp_path / "source"), bits=4, format=format)
    model = model_by_the_lines(params, tmp_path / "out", format)
    inputs = inputs_for("llama")
    assert type(model).__name__ == name
    error = relative_error(output_of(model, inputs), jaxoff.apply(params, **inputs))
    assert error < tolerance(format, "4")


@pytest.mark.parametrize(
    ("format", "settings"),
    [
        case(CT, "4", in_ci=True),
        case(CT, "mixed", in_ci=False),
        case(CT, "FP8_DYNAMIC", in_ci=False),
        case("gptq", "4", in_ci=False),
        case("dense", "4", in_ci=False),
    ],
)
def test_the_line_gives_an_embedding_models_vectors(tmp_path, format, settings):
    saved(tmp_path / "source", "llama", "LlamaModel")
    add_pooling(tmp_path / "source")
    params = rounded(jaxoff.load(tmp_path / "source"), format=format, **SETTINGS[settings])
    model = model_by_the_lines(params, tmp_path / "out", format)
    last = jaxoff.apply(params, np.array([params.tokenizer.encode("a tide")]))[0, -1]
    error = relative_error(model.encode("a tide"), last / np.linalg.norm(last))
    assert error < tolerance(format, settings)
