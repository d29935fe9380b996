"""The yardstick: KL from the full-precision model on each kind of text, in float32 PyTorch."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

LENGTH = 256
KINDS = ("wikitext", "technical", "code", "foreign")
_REQUESTS = (
    "Summarize this.",
    "Explain this simply.",
    "What is this about?",
    "Rewrite this more clearly.",
)
_PASSAGE = 64  # tokens of a chat's question


def windows(tokenizer: Any, path: Path, count: int) -> np.ndarray:
    """Spread evenly over the text."""
    ids = np.array(
        tokenizer(path.read_text(encoding="utf-8"), add_special_tokens=False, verbose=False)[
            "input_ids"
        ]
    )
    return np.stack(
        [
            ids[start : start + LENGTH]
            for start in np.linspace(0, len(ids) - LENGTH, count).astype(int)
        ]
    )


def open_model(source: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()


def mean_of(scores: Mapping[str, Any]) -> dict[str, float]:
    """Over the four kinds, whose windows are independent."""
    error = math.hypot(*(scores[kind]["kl_error"] for kind in KINDS)) / len(KINDS)
    return {"kl": sum(scores[kind]["kl"] for kind in KINDS) / len(KINDS), "kl_error": error}


class Scorer:
    """The reference's final states are made once, and kept in `folder`.

    A chat model is also scored on "chats".
    """

    def __init__(
        self, source: str, tokenizer: Any, tokens: Mapping[str, np.ndarray], folder: Path
    ) -> None:
        self._reference = open_model(source)
        self._tokenizer = tokenizer
        path = folder / "states.pt"
        if not path.exists():
            rows = {kind: [(row, 1) for row in torch.tensor(tokens[kind])] for kind in KINDS}
            rows |= {"chats": self._write_chats(tokens)} if tokenizer.chat_template else {}
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(
                {
                    kind: [(*row, _states(self._reference, *row)) for row in rows[kind]]
                    for kind in rows
                },
                path,
            )
        # Each is its tokens, the first that counts, and the states.
        self._rows = torch.load(path, weights_only=True)

    @torch.no_grad()
    def __call__(self, model: Any) -> dict[str, Any]:
        scores = {}
        hits = []
        for kind, rows in self._rows.items():
            figures = []
            for row, first, states in rows:
                ours = _predictions(model, _states(model, row, first))
                theirs = _predictions(self._reference, states)
                losses = [
                    torch.nn.functional.nll_loss(each, row[first:]) for each in (ours, theirs)
                ]
                figures.append(
                    [*map(float, losses), float((theirs.exp() * (theirs - ours)).sum(-1).mean())]
                )
                right = torch.stack(
                    [each.argmax(-1) == row[first:] for each in (ours, theirs)], dim=1
                )
                words = (
                    last_words(self._tokenizer.batch_decode(row[first:, None]))
                    if kind in KINDS
                    else ()
                )
                hits += [right[word].all(dim=0).tolist() for word in words]
            loss, reference_loss, kl = np.mean(figures, axis=0)
            error = np.std(figures, axis=0, ddof=1)[2]
            scores[kind] = {"perplexity": math.exp(loss), "damage": loss - reference_loss, "kl": kl}
            scores[kind]["kl_error"] = error / math.sqrt(len(rows))
        accuracy, reference_accuracy = np.mean(hits, axis=0)
        return scores | {
            "last_word": {"accuracy": accuracy, "reference": reference_accuracy, "words": len(hits)}
        }

    @torch.no_grad()
    def _write_chats(self, tokens: Mapping[str, np.ndarray]) -> list[tuple[torch.Tensor, int]]:
        """Questions on passages of the four texts. Only the reference's answers count."""
        tokenizer = self._tokenizer
        passages = np.vstack([tokens[kind][:: len(KINDS), :_PASSAGE] for kind in KINDS])
        questions = (
            f"{tokenizer.decode(row)}\n\n{_REQUESTS[at % len(_REQUESTS)]}"
            for at, row in enumerate(passages)
        )
        chats = [[{"role": "user", "content": question}] for question in questions]
        tokenizer.padding_side = "left"
        prompts = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        torch.manual_seed(0)
        written = self._reference.generate(
            **prompts, do_sample=True, temperature=0.7, max_new_tokens=LENGTH // 2
        )
        rows = []
        for prompt, mask, row in zip(
            prompts["input_ids"], prompts["attention_mask"].bool(), written, strict=True
        ):
            answer = row[len(prompt) :]
            end = [*answer.tolist(), tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1
            rows.append((torch.cat([prompt[mask], answer[:end]]), int(mask.sum())))
        return rows


def last_words(pieces: Sequence[str]) -> list[slice]:
    """The tokens of each word that stands before a sentence's full stop."""
    words = []
    start = None
    for at, piece in enumerate(pieces[:-1]):
        if start is not None and piece.strip() == "." and pieces[at + 1][:1].isspace():
            words.append(slice(start, at))
        start = None if not piece.strip().isalpha() else at if piece.startswith(" ") else start
    return words


@torch.no_grad()
def _states(model: Any, row: torch.Tensor, first: int) -> torch.Tensor:
    return model.base_model(row[None], use_cache=False)[0][0, first - 1 : -1]


def _predictions(model: Any, states: torch.Tensor) -> torch.Tensor:
    return model.get_output_embeddings()(
        states / getattr(model.config, "logits_scaling", 1)
    ).log_softmax(-1)
