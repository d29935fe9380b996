"""What is fixed in Ollama's own engine, which runs some families in place of llama.cpp.

These are facts of Ollama 0.24. For the other families it has a copy of an older llama.cpp.
"""

import math
from dataclasses import dataclass

from jaxoff.models.gguf.rope import rope_vectors, scaling_factor
from jaxoff.models.parts.rope import Rope, yarn_gain

SENTENCEPIECE = "sentencepiece"  # It is that kind of tokenizer, with no space put before a text.


@dataclass(frozen=True)
class OllamaEngine:
    """Its code for one family.

    Attributes:
        splitting: the only kind of tokenizer that it has, whatever the header says. It is
            llama.cpp's name of a byte-level splitting, or `SENTENCEPIECE`.
        stands_in_for: another splitting that it is given, and that differs only at combining marks.
        reads_merges: it tokenizes SentencePiece by the list of merges, and not by the scores.
        default_stop: the id at which it stops if the header names no end of a turn.
        yarn_weights: the values of `yarn_gain`'s weight whose attention factor it can apply.
        reads_divisors: it reads the tensor of RoPE's divisors.
        reads_pattern: it reads which blocks have a window.
    """

    splitting: str
    stands_in_for: str | None = None
    reads_merges: bool = False
    default_stop: int | None = None
    yarn_weights: tuple[int, ...] = (0,)
    reads_divisors: bool = False
    reads_pattern: bool = False

    def takes(self, splitting: str) -> bool:
        return splitting in (self.splitting, self.stands_in_for)

    def rope_obstacle(self, rope: Rope) -> str | None:
        kind = rope.settings["kind"]
        if rope_vectors(rope) and not self.reads_divisors:
            return f"it lacks the RoPE scaling {kind!r} for this family"
        if kind == "yarn" and not any(has_gain(rope, weight) for weight in self.yarn_weights):
            return f"it does not apply YaRN's attention factor of {rope.amplitude:.3g}"
        return None


def older_llama_cpp_obstacle(splitting: str) -> str | None:
    if splitting == "qwen35":
        return f"for this family it lacks the kind of tokenizer {splitting!r}"
    return None


def has_gain(rope: Rope, weight: int) -> bool:
    """Whether YaRN's attention factor is the one of this weight. That of the weight 0 is 1."""
    return math.isclose(rope.amplitude, yarn_gain(scaling_factor(rope), weight), rel_tol=1e-5)
