"""Which part of a long chat or pair becomes its sample, and how much samples repeat one another."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxoff.core.errors import JaxoffWarning
from jaxoff.data.tokenizing import Example
from jaxoff.models.tasks import IGNORED

CONTEXT = 16  # two places count as the same if so many tokens up to them are
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MOST_COMPARED = 2**20  # tokens, which are plenty to tell whether samples are alike
_REMEDY = "If the model's positions and the memory allow, a larger --seq-len (seq_len=) keeps more"


def context_hashes(ids: np.ndarray) -> np.ndarray:
    """uint64, in the shape of `ids`: for each place, a hash of the `CONTEXT` tokens
    that end there.
    """
    length = ids.shape[-1]
    padded = np.pad(
        ids.astype(np.uint64) + np.uint64(1), [*[(0, 0)] * (ids.ndim - 1), (CONTEXT - 1, 0)]
    )
    hashes = np.zeros(ids.shape, np.uint64)
    for start in range(CONTEXT):
        hashes = hashes * _MULTIPLIER + padded[..., start : start + length]
    return hashes


def choose_windows(
    examples: Sequence[Example], length: int, seed: int, prompt_apart: bool
) -> list[Example]:
    """The examples as they are, each cut at its end, unless that leaves them alike or leaves most
    of them out.
    """
    wholes = [example.whole or example for example in examples]
    kept = sum(example.size for example in examples) / sum(whole.size for whole in wholes)
    distinct = _distinct_share(examples, prompt_apart)
    cut = [index for index, example in enumerate(examples) if example.whole]
    if not cut or (
        kept >= 0.5 and distinct >= 0.5 and all(example.is_of_use for example in examples)
    ):
        if any(example.lost for example in examples):
            warnings.warn(f"{_cuts(examples, length)}. {_REMEDY}.", JaxoffWarning, stacklevel=1)
        if distinct < 0.25:
            message = (
                f"The samples are much alike: only {distinct:.0%} of their tokens stand in a "
                "context of their own."
            )
            warnings.warn(
                f"{message} More varied data gives a truer result.", JaxoffWarning, stacklevel=1
            )
        return list(examples)

    compared = _first_tokens(wholes, prompt_apart)
    hashes, counts = np.unique(
        np.concatenate([np.unique(context_hashes(ids)) for ids in compared]), return_counts=True
    )
    shared = hashes[counts > 1]
    generator = np.random.default_rng(seed)
    chosen = list(examples)
    for index in cut:
        whole = wholes[index]
        ids = _read_ids(whole, prompt_apart)
        labels = np.full(len(ids), IGNORED) if prompt_apart else whole.all_labels
        # A token counts if no other sample has it there, and twice if it is also predicted.
        worth = np.cumsum(np.r_[0, ~np.isin(context_hashes(ids), shared) * 1 + (labels != IGNORED)])
        totals = worth[length:] - worth[1 : max(len(worth) - length + 1, 1)]
        start = generator.choice(np.flatnonzero(totals == totals.max())) if len(totals) else 0
        # The first token stays, since models park their attention on it.
        window = np.r_[0, start + 1 : min(start + length, len(ids))]
        if prompt_apart:
            chosen[index] = replace(examples[index], prompt=ids[window])
        else:
            chosen[index] = Example.labelled(ids[window], labels[window])
    fault = "would be much alike" if distinct < 0.5 else "would lose most of their tokens"
    warnings.warn(
        f"{_cuts(examples, length)}. Cut at their ends they {fault}, so each gives the window that "
        f"differs most from the others. {_REMEDY}: half of them have "
        f"{np.median([wholes[index].size for index in cut]):.0f} tokens or more.",
        JaxoffWarning,
        stacklevel=1,
    )
    return chosen


def _cuts(examples: Sequence[Example], length: int) -> str:
    lost = [example.lost for example in examples if example.lost]
    return (
        f"{len(lost)} of {len(examples)} samples are longer than {length} tokens, and lose "
        f"{sum(lost):,} tokens in all"
    )


def _read_ids(example: Example, prompt_apart: bool) -> np.ndarray:
    return np.asarray(example.prompt) if prompt_apart else example.ids


def _first_tokens(examples: Sequence[Example], prompt_apart: bool) -> list[np.ndarray]:
    count = np.searchsorted(np.cumsum([example.size for example in examples]), _MOST_COMPARED) + 2
    return [_read_ids(example, prompt_apart) for example in examples[: int(count)]]


def _distinct_share(examples: Sequence[Example], prompt_apart: bool) -> float:
    hashes = np.concatenate([context_hashes(ids) for ids in _first_tokens(examples, prompt_apart)])
    return len(np.unique(hashes)) / len(hashes) if len(hashes) else 1.0
