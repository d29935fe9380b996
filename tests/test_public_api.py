"""Programs written against a release keep working: lines may be added to the snapshot, never
changed or removed.
"""

import inspect
from dataclasses import fields
from pathlib import Path

import numpy as np
import typer

import jaxoff
import jaxoff_torch
from jaxoff.cli.commands import app
from tests.tiny import TOKENS, rounded

SNAPSHOT = Path(__file__).parent / "fixtures" / "public-api.txt"
ATTRIBUTES = {
    "Params": "config tokenizer nbytes architecture report",
    "QArray": "codes scales zero_points shape bits group_size symmetric activation_bits "
    "input_axes nbytes dequantize dtype ndim",
    "Parallel": "devices mesh size rank",
}


def arguments_of(name, function):
    yield name
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        position = "keyword" if each.kind is each.KEYWORD_ONLY else index
        yield f"{name}: {each.name}, {position}" + (
            "" if each.default is each.empty else f", {each.default!r}"
        )


def public_api(params):
    adapters = jaxoff.lora_ga(
        params, jaxoff.Config(data=TOKENS[:1]), rank=1, targets="*.1.*.q_proj"
    )
    packed = rounded(params)
    finetuned = jaxoff.finetune(
        params, jaxoff.Config(data=TOKENS[:1]), jaxoff.Finetuning(rank=1, steps=1)
    )
    callables = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in (jaxoff, jaxoff_torch)
        for name in package.__all__
    }
    callables |= {
        "jaxoff.Architecture.sequential": callables.pop("jaxoff.Architecture").sequential,
        "jaxoff.Config.efficientqat": jaxoff.Config.efficientqat,
        "jaxoff.Config.from_recipe": jaxoff.Config.from_recipe,
        "jaxoff.OffloadContext.backward": jaxoff.OffloadContext.backward,
        "jaxoff.models.LanguageModel.__init__": jaxoff.models.LanguageModel.__init__,
        "jaxoff.models.LanguageModel.__call__": jaxoff.models.LanguageModel.__call__,
        "LoraGA.save": adapters.save,
        "Finetuned.save": finetuned.save,
        "Finetuned.merge": finetuned.merge,
        "Report.plot": packed.report.plot,
    }
    for name, each in callables.items():
        yield from (
            [name]
            if isinstance(each, type) and issubclass(each, Exception)
            else arguments_of(name, each)
        )
    for result in (
        adapters,
        finetuned,
        packed.report,
        jaxoff.plan(params),
        jaxoff.evaluate(params, np.array(TOKENS[:1])),
    ):
        yield from (
            f"{type(result).__name__}.{each.name}" for each in fields(result) if each.name[0] != "_"
        )
    for value in (
        params,
        packed["model"]["layers"]["0"]["mlp"]["up_proj"]["kernel"],
        jaxoff.Parallel(),
    ):
        kind = type(value).__name__
        yield from (f"{kind}.{name}" for name in ATTRIBUTES[kind].split() if hasattr(value, name))
    for name, command in typer.main.get_command(app).commands.items():
        for each in command.params:
            yield (
                f"jaxoff {name} {'/'.join(each.opts + each.secondary_opts)}"
                + " (repeated)" * each.multiple
            )


def test_the_public_names_arguments_and_flags_are_those_of_the_snapshot(llama):
    assert set(public_api(llama)) == set(SNAPSHOT.read_text().splitlines())
