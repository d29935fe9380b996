"""Tiny models with real chat templates, and what TRL and jaxoff each train them on."""

import re
from functools import cache
from importlib.resources import files

import datasets
import numpy as np
import transformers
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from jaxoff import Config, Finetuning
from jaxoff.formats.loading import shapes_of
from jaxoff.planning.finetuning import draw_steps
from jaxoff.runtime.machine import Machine
from tests.tiny import tiny_config, tiny_model

TEMPLATES = files("trl") / "chat_templates"
_VOCABULARY = 512
_CONTROL_TOKEN = re.compile(
    r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|</?think>|</?tool_call>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"
)
_PROSE = "What is it? It is high tide, and then low tide.\n\nThe user asks the assistant.\n"


@cache
def _byte_pairs():
    """A few merges, so that a token can span a prompt and its completion."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<pad>", "<eos>", "<bos>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([_PROSE], trainer)
    return tokenizer.to_str()


def tokenizer_with(name):
    """Its EOS is none of the template's own tokens, as in a base model that is given a template."""
    template = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_byte_pairs()),
        pad_token="<pad>",
        eos_token="<eos>",
        bos_token="<bos>",
        chat_template=template,
    )
    tokenizer.add_tokens(sorted(set(_CONTROL_TOKEN.findall(template))), special_tokens=True)
    return tokenizer


def _sizes(tokenizer, positions=2**16):
    return {"vocab_size": max(len(tokenizer), _VOCABULARY), "max_position_embeddings": positions}


def shapes_with(tokenizer, positions=2**16):
    """A model without weights, which is enough to make samples for."""
    sizes = _sizes(tokenizer, positions)
    params = shapes_of(tiny_config("llama", eos_token_id=tokenizer.eos_token_id, **sizes))
    params.assets = params.assets.with_tokenizer(tokenizer)
    return params


def ours(params, rows, seq_len="auto", **settings):
    """The samples, each as its ids and its labels."""
    cfg = Config(data=rows, seq_len=seq_len)
    steps = draw_steps(Machine.of(params), params, cfg, Finetuning(validation=0, **settings))
    return _up_to_last_label(steps.training.columns["input_ids"], steps.training.columns["labels"])


def theirs(tokenizer, rows, folder, max_length=None, **settings):
    """The same by TRL."""
    settings = trl.SFTConfig(
        str(folder), use_cpu=True, bf16=False, report_to=[], max_length=max_length, **settings
    )
    data = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    model = tiny_model("llama", **_sizes(tokenizer))
    trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
    batch = trainer.data_collator(list(trainer.train_dataset))
    return _up_to_last_label(batch["input_ids"].numpy(), batch["labels"].numpy())


def _up_to_last_label(ids, labels):
    """What follows it changes no prediction, and neither does the label of the first token."""
    samples = []
    for row, own in zip(ids, labels, strict=True):
        end = np.flatnonzero(own != -100)[-1] + 1
        samples.append((row[:end].tolist(), [-100, *own[1:end].tolist()]))
    return sorted(samples)


def spelt(tokenizer, samples):
    """Each sample's text, with what is predicted between « and »."""
    texts = []
    for ids, labels in samples:
        edges = np.flatnonzero(np.diff(np.array(labels) != -100)) + 1
        runs = [tokenizer.decode(run) for run in np.split(ids, edges)]
        texts.append("".join(f"«{run}»" if at % 2 else run for at, run in enumerate(runs)))
    return texts
