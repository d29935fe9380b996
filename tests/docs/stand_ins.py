"""Tiny models, files and variables for what the examples take as given.

Each is made only if a page names it.
"""

import importlib
import json
import re
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import peft

import jaxoff
from jaxoff_torch import from_torch
from tests.formats.test_gguf import LICENCE, VOCABULARY, trained_tokenizer
from tests.formats.test_gguf_vision import save_source
from tests.interop.engine import models as other_models
from tests.tiny import SQUARE, batch_for, rounded, tiny_model

SAMPLES, LENGTH = 32, 128  # the README's, so that most examples share their compiled code
_CHAT = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}{{ "
    "'<s>' if add_generation_prompt }}"
)
_LINES = [line.strip() for line in LICENCE.read_text().splitlines() if len(line) > 50]


def _torch_model(family="llama", **overrides):
    return tiny_model(
        family, vocab_size=VOCABULARY, max_position_embeddings=512, **SQUARE | overrides
    )


@cache
def _params(family="llama", **overrides):
    """With a tokenizer that GGUF can hold."""
    tokenizer = trained_tokenizer("gpt-2")
    tokenizer.chat_template = _CHAT
    return from_torch(_torch_model(family, **overrides), tokenizer)


def model(path):
    jaxoff.export(_params(), path)


def wide_model(path):
    """The K-quants need rows of 256."""
    jaxoff.export(_params(hidden_size=256, intermediate_size=256), path)


def model_with_experts(path):
    jaxoff.export(_params("mixtral", num_local_experts=2, num_experts_per_tok=1), path)


def model_with_tower(path):
    save_source(path, "idefics3")


def quantized_model(path):
    jaxoff.export(rounded(_params(), bits=4), path)


def gguf_file(path):
    shutil.move(
        jaxoff.export(rounded(_params(), bits=8, format="gguf"), f"{path}.d", "gguf")
        / "model.gguf",
        path,
    )


def adapter(path):
    model(base := path.with_name(f"{path.name}-base"))
    wrapped = peft.get_peft_model(_torch_model(), peft.LoraConfig(r=2, init_lora_weights=False))
    wrapped.peft_config["default"].base_model_name_or_path = str(base)
    wrapped.save_pretrained(path, save_embedding_layers=False)


def other_model(path):
    other_models.make(
        "Olmo2ForCausalLM",
        **other_models.TEXT | {"vocab_size": VOCABULARY, "max_position_embeddings": 512},
    ).save_pretrained(path)
    trained_tokenizer("gpt-2").save_pretrained(path)


def text(path):
    path.write_text(" ".join(np.random.default_rng(0).choice(LICENCE.read_text().split(), 5000)))


def chats(path):
    turns = ([("user", line[:25]), ("assistant", line[25:])] for line in _LINES[: 2 * SAMPLES])
    rows = (
        {"messages": [{"role": role, "content": content} for role, content in each]}
        for each in turns
    )
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def model_with_tools(path):
    tokenizer = trained_tokenizer("gpt-2")
    tokenizer.chat_template = "{{ tools[0].function.name }}{{ enable_thinking }}" + _CHAT
    jaxoff.export(from_torch(_torch_model(), tokenizer), path)


def tools(path):
    path.write_text(json.dumps([{"type": "function", "function": {"name": "tide"}}]))


# A pattern for a name in an example, and what writes it. A Hub id becomes a folder of that name,
# which comes first.
FILES = {
    r"HuggingFaceTB/SmolLM2-\w+(-Instruct)?|MODEL|BASE|(?<=load\(\")model": model,
    r"Qwen/Qwen3-0\.6B": model_with_tools,
    r"HuggingFaceTB/SmolVLM-256M-Instruct": model_with_tower,
    r"WIDE_MODEL": wide_model,
    r"MODEL_WITH_EXPERTS": model_with_experts,
    r"QUANTIZED": quantized_model,
    r"my-adapter": adapter,
    r"my-olmo2": other_model,
    r"my-vit": other_models.save_vit,
    r"photos": other_models.save_pictures,
    r"tools\.json": tools,
    r"theirs\.gguf": gguf_file,
    r"[\w-]+\.txt": text,
    r"[\w-]+\.jsonl": chats,
}

# The variables that a fragment of Python uses without defining them.
_BATCH = batch_for("llama")
VARIABLES = {
    **{name: lambda name=name: importlib.import_module(name) for name in ("jax", "jaxoff", "peft")},
    "params": _params,
    "qparams": lambda: rounded(_params(), bits=4),
    "config": lambda: _params().config,
    "cfg": lambda: jaxoff.Config(bits=4, method="rtn"),
    "batch": lambda: _BATCH,
    "batches": lambda: [_BATCH, _BATCH],
    "ids": lambda: _BATCH["input_ids"],
    "mask": lambda: _BATCH["attention_mask"],
    "labels": lambda: _BATCH["labels"],
}

# A pattern, and what takes its place: where an example needs a special MODEL, or leaves a blank for
# the reader.
REPLACEMENTS = {
    r"MODEL(?=.* --grid q\d_k)": "WIDE_MODEL",
    r"MODEL(?=.*\.experts\.)": "MODEL_WITH_EXPERTS",
    r"(?<=lambda logits, batch: )\.\.\.": "logits.var()",
}


def prepare(code):
    """The code with its replacements.

    The files that it names are written into the working directory.
    """
    for pattern, replacement in REPLACEMENTS.items():
        code = re.sub(pattern, replacement, code)
    for pattern, write in FILES.items():
        for found in re.finditer(rf"(?<![\w/.-])(?:{pattern})(?![\w/.-])", code):
            if not (path := Path(found[0]).absolute()).exists():
                path.parent.mkdir(exist_ok=True)
                write(path)
    return code


class Variables(dict):
    """The globals of a page."""

    def __missing__(self, name):
        return self.setdefault(name, VARIABLES[name]())
