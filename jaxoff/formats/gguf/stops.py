"""The tokens at which llama.cpp stops by their spelling, whatever the header says."""

from collections.abc import Collection

from jaxoff.formats.gguf.vocabulary import NORMAL, USER_DEFINED

_ENDS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "</s>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
)
# Models that fill in code have three further stops, each under this name in a header. Where the
# header gives none, llama.cpp takes one of these spellings.
INFILL_STOPS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


def spelled_stops(tokens: Collection[str], given: Collection[str] = ()) -> list[str]:
    """Those of `tokens` that are stops. `given` has the names of the header's own special ids."""
    known = set(tokens)
    stops = [token for token in _ENDS if token in known]
    for name, spellings in INFILL_STOPS.items():
        if name not in given:
            stops += [token for token in spellings if token in known][:1]
    return [token for token in stops if token not in exempt_stops(known)]


def exempt_stops(tokens: Collection[str]) -> dict[str, int]:
    """The spellings that end no turn in this vocabulary, each with the type that it then has."""
    exempt = {}
    calls_tools = "<|call|>" in tokens or "<|calls|>" in tokens
    if calls_tools and ("<|return|>" in tokens or "<|flush|>" in tokens):
        exempt["<|end|>"] = USER_DEFINED  # gpt-oss ends each message of a turn with it.
    if "<|tool_response>" in tokens:
        exempt["</s>"] = NORMAL  # Gemma 4 has it as a tag of HTML.
    return exempt
