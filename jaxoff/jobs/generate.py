"""`generate`: from a prompt in any of its forms to the model's answer in that form."""

import reprlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxoff.core.checks import check_seed
from jaxoff.core.config import Offload
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.events import Listener, Progress
from jaxoff.core.generation import Generation
from jaxoff.core.parallel import Parallel
from jaxoff.data.inputs import check_token_ids
from jaxoff.data.records import Chat, token_ids
from jaxoff.data.tokenizing import Encoder
from jaxoff.data.tools import TemplateOptions, check_options_are_read, template_options
from jaxoff.jobs.continuation import Continuation
from jaxoff.models.params import Params, checked_leaves
from jaxoff.models.text_model import TextModel, first_token, special_tokens
from jaxoff.parallel import hosts
from jaxoff.planning.writing import place_decoding
from jaxoff.runtime.decoding import TOKENS_PER_CALL, decode
from jaxoff.runtime.identity import check_finite
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.sampling import Sampling

MAX_NEW_TOKENS = 32


def generate(
    params: Params,
    prompt: Any,
    *,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: str | Sequence[str] | None = None,
    generation_config: bool = False,
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    on_text: Callable[[Any], object] | None = None,
    seed: int = 0,
    offload: Offload | None = None,
    parallel: Parallel | None = None,
    on_event: Listener | None = None,
) -> Any:
    """What the model writes after `prompt`, without the prompt. It stops at an end-of-text token.

    Args:
        prompt: a string, or a list of chat messages, gives a string. A list of those gives a list.
            Token ids give token ids; in a batch, rows that end early repeat their last token.
        max_new_tokens: by default, 32.
        temperature: 0 is greedy, and the default.
        top_k: sample among the so many likeliest tokens. 0 is all.
        top_p: sample among the fewest tokens that together have this probability.
        repetition_penalty: above 1, tokens that the prompt or the new text has get less likely.
        stop: the text ends before the first of these strings. Token ids end with the token that
            completes it.
        generation_config: take the settings above that are not given from the model's
            generation_config.json.
        tools: JSON schemas or functions, which each chat offers to the model. The text then keeps
            its special tokens, since those may mark a call.
        chat_template_kwargs: variables of the chat template, such as `enable_thinking`.
        on_text: called with each new piece of the text as it is written; for a batch, with a list
            of a piece a row.
    """
    settings = Generation(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        stop=stop,
        generation_config=generation_config,
    )
    check_seed(seed)
    if on_text is not None and not callable(on_text):
        raise JaxoffError(f"on_text is {on_text!r}; expected a function, such as print.")
    options = template_options(tools, chat_template_kwargs)
    _check_generates(params)
    if generation_config:
        settings = settings.fill_from(params.assets.generation_config)
    if not settings.temperature and (top_k or top_p not in (None, 1)):
        message = (
            "top_k and top_p do nothing at temperature 0, which is greedy. Give a temperature too."
        )
        warnings.warn(message, JaxoffWarning, stacklevel=2)
    rows, is_text, is_batch = read_prompts(prompt, params, options)
    count = settings.max_new_tokens or MAX_NEW_TOKENS
    sampling = _make_sampling(params, settings, seed)
    texts = []
    if is_text or settings.stop or on_text:
        tokenizer = params.assets.required_tokenizer()
        endings = sampling.endings.tolist()
        contexts = rows if params.chain.task.continues_prompt else [[]] * len(rows)
        texts = [
            Continuation(tokenizer, context, endings, settings.stop or (), "tools" in options)
            for context in contexts
        ]

    machine = Machine.of(params, offload, parallel, on_event)
    hosts.check_same([hosts.fingerprint(rows), repr(settings), int(seed)], "prompt or setting")
    # Several processes must all pause after the same tokens, and perhaps only one of them has a
    # listener.
    stride = 1 if on_text and not hosts.is_multiprocess() else TOKENS_PER_CALL

    def watch(written: np.ndarray) -> bool:
        """Whether every text has ended."""
        machine.notify(Progress("Generating", written.shape[1], count))
        ended = [text.find_end(new) for text, new in zip(texts, written, strict=False)]
        if on_text is not None:
            pieces = [
                text.take_piece(new, len(new) == count)
                for text, new in zip(texts, written, strict=True)
            ]
            if any(pieces):
                on_text(pieces if is_batch else pieces[0])
        return bool(texts) and all(ended)

    longest = max(map(len, rows))
    run = place_decoding(machine, params, len(rows), longest, longest + count)
    results: Any = run.walk(lambda walk: decode(walk, params, rows, count, sampling, watch, stride))
    if is_text:
        results = [text.read_text(new) for text, new in zip(texts, results, strict=True)]
    elif texts:
        lengths = np.array([text.length or count for text in texts])
        results = np.take_along_axis(
            results, np.minimum(np.arange(lengths.max()), lengths[:, None] - 1), axis=1
        )
    return results if is_batch else results[0]


def _check_generates(params: Params) -> None:
    checked_leaves(params)
    params.architecture.check_predicts_tokens("generate")
    if not params.architecture.causal:
        raise JaxoffError(
            "The model's config has is_causal=false: its tokens see later ones, so it cannot "
            "generate."
        )
    check_finite(params)


def _make_sampling(params: Params, settings: Generation, seed: int) -> Sampling:
    def unless_neutral(value: float | None, neutral: float) -> np.float32 | None:
        return None if value is None or np.float32(value) == neutral else np.float32(value)

    endings = list(special_tokens(params, "eos_token_id"))
    # The text leaves special tokens out, so one that is a stop string is found by its id.
    if settings.stop:
        added = params.assets.required_tokenizer().added_tokens_decoder
        endings += [
            index
            for index, token in added.items()
            if token.special and token.content in settings.stop
        ]
    return Sampling(
        jax.random.key(seed),
        unless_neutral(settings.temperature, 0),
        np.array(endings, np.int32),
        top_k=unless_neutral(settings.top_k, 0),
        top_p=unless_neutral(settings.top_p, 1),
        repetition_penalty=unless_neutral(settings.repetition_penalty, 1),
    )


def read_prompts(
    prompt: Any, model: TextModel, options: TemplateOptions
) -> tuple[list[Any], bool, bool]:
    """The rows of token ids, whether the prompt was text, and whether it was a batch."""
    if not isinstance(prompt, str) and not _has_items(prompt):
        raise JaxoffError(f"The prompt is {prompt!r}; expected text, chat messages or token ids.")
    is_batch = not _is_text(prompt) and (_is_text(prompt[0]) or np.ndim(prompt[0]) > 0)
    prompts = list(prompt) if is_batch else [prompt]
    is_text = _is_text(prompts[0])
    encoder = Encoder(model)

    def encode(each: Any) -> Any:
        if options and (isinstance(each, str) or not is_text):
            raise JaxoffError(
                f"The prompt {reprlib.repr(each)} is no chat, so no template would read "
                f"{' or '.join(options)}. Give messages, as "
                '[{"role": "user", "content": ...}].'
            )
        if isinstance(each, str) and is_text:
            return encoder.prompt(each)
        if _is_text(each) != is_text or (
            is_text and not all(isinstance(message, Mapping) for message in each)
        ):
            raise JaxoffError(
                f"The prompt has {reprlib.repr(each)}; expected only texts and chats, or only "
                "token ids."
            )
        if is_text:
            chat = Chat(list(each), options, awaits_answer=True)
            ids = encoder.chat(chat)
            if options:
                check_options_are_read(encoder.template, chat)
            return ids
        return np.asarray(each) if is_batch else token_ids(each, "The prompt")

    rows = list(map(encode, prompts))
    if model.text_side.task.continues_prompt:
        rows = [row if len(row) else [first_token(model)] for row in rows]
    for row in rows:
        check_token_ids(token_ids(row, "The prompt"), model.text_side, "The prompt")
    return rows, is_text, is_batch


def _has_items(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, Mapping) and len(value) > 0


def _is_text(prompt: Any) -> bool:
    """A string, or the messages of a chat."""
    if isinstance(prompt, str):
        return True
    return getattr(prompt, "ndim", 1) > 0 and _has_items(prompt) and isinstance(prompt[0], Mapping)
