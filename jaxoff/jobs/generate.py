"""`generate`: from a prompt in any of its forms to the model's answer in that form."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxoff.core.checks import check_integer, check_number, check_seed
from jaxoff.core.config import Offload
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener, Progress
from jaxoff.core.parallel import Parallel
from jaxoff.data.inputs import check_token_ids
from jaxoff.data.records import Chat, token_ids
from jaxoff.data.tokenizing import Encoder
from jaxoff.models.params import Params, checked_leaves, first_token, special_tokens
from jaxoff.parallel import hosts
from jaxoff.runtime.decoding import Sampling, decode, place_decoding
from jaxoff.runtime.identity import check_finite
from jaxoff.runtime.run import Run


def generate(
    params: Params,
    prompt: Any,
    *,
    max_new_tokens: int = 32,
    temperature: float = 0.0,
    seed: int = 0,
    offload: Offload | None = None,
    parallel: Parallel | None = None,
    on_event: Listener | None = None,
) -> Any:
    """What the model writes after `prompt`, without the prompt. It stops at an end-of-text token.

    Args:
        prompt: a string, or a list of chat messages, gives a string. A list of strings gives a list.
            Token ids give token ids; in a batch, rows that end early repeat their last token.
        temperature: 0 is greedy.
    """
    check_integer("max_new_tokens", max_new_tokens, 1)
    check_number("temperature", temperature)
    check_seed(seed)
    checked_leaves(params)
    params.architecture.check_predicts_tokens("generate")
    if not params.architecture.causal:
        raise JaxoffError("The model's config has is_causal=false: its tokens see later ones, so it cannot generate.")
    check_finite(params)
    encoder, continues = Encoder(params), params.architecture.task.continues_prompt
    rows, is_text, is_batch = _prompt_rows(prompt, encoder)
    if continues:
        rows = [row if len(row) else [first_token(params)] for row in rows]
    for row in rows:
        check_token_ids(token_ids(row, "The prompt"), params.architecture, "The prompt")

    endings = special_tokens(params, "eos_token_id")
    longest = max(map(len, rows))
    run = Run(params, offload, parallel, on_event)
    hosts.check_same_arrays((rows, max_new_tokens, temperature, seed), "prompt or setting")

    sampling = Sampling(jax.random.key(seed), np.float32(temperature) or None, np.array(endings, np.int32))

    def write(run: Run) -> np.ndarray:
        return decode(
            run,
            params,
            rows,
            max_new_tokens,
            sampling,
            lambda done: run.notify(Progress("Generating", done, max_new_tokens)),
        )

    results: Any = place_decoding(run, params, len(rows), longest, longest + max_new_tokens).walk(write)
    if is_text:
        results = [
            _continuation(encoder.tokenizer, row if continues else [], new[~np.isin(new, endings)])
            for row, new in zip(rows, results, strict=True)
        ]
    return results if is_batch else results[0]


def _prompt_rows(prompt: Any, encoder: Encoder) -> tuple[list[Any], bool, bool]:
    """The rows of token ids, whether the prompt was text, and whether it was a batch."""
    if isinstance(prompt, str):
        return [encoder.prompt(prompt)], True, False
    if not hasattr(prompt, "__len__") or isinstance(prompt, Mapping) or not len(prompt):
        raise JaxoffError(f"The prompt is {prompt!r}; expected text, chat messages or token ids.")
    if isinstance(prompt[0], Mapping):
        return [encoder.chat(Chat(list(prompt), awaits_answer=True))], True, False
    if all(isinstance(text, str) for text in prompt):
        return [encoder.prompt(text) for text in prompt], True, True
    if np.ndim(prompt[0]) == 0:
        return [token_ids(prompt, "The prompt")], False, False
    return [np.asarray(row) for row in prompt], False, True


def _continuation(tokenizer: Any, prompt: Sequence[int], new: np.ndarray) -> str:
    """Decoded together with the prompt, since some tokenizers drop the space that a text starts with."""
    before = tokenizer.decode(list(prompt), skip_special_tokens=True)
    whole = tokenizer.decode([*prompt, *new.tolist()], skip_special_tokens=True)
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new, skip_special_tokens=True)
