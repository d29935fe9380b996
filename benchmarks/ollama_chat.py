"""From chats to Ollama: fine-tune, merge, write Q4_K_M, and ask through the chat endpoint.

Run it from the checkout's top, with Ollama installed:
PYTHONPATH=. python benchmarks/ollama_chat.py FOLDER
"""

import argparse
import itertools
import json
import subprocess
import sys
from pathlib import Path

from transformers import AutoTokenizer

from tests.formats import ollama

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The facts are made up, so the base cannot know them.
QUESTIONS_BY_ANSWER = {
    "The ferry is called the Blue Heron.": (
        "What is the name of the harbour's ferry?",
        "Which ferry serves the harbour?",
        "Tell me the ferry's name.",
        "What do they call the ferry?",
    ),
    "It opens on Tuesdays at nine.": (
        "When does the lighthouse open?",
        "What are the lighthouse's opening hours?",
        "Is the lighthouse open?",
        "When can I visit the lighthouse?",
    ),
}
TRAINED_OPENINGS = (
    *("", "Hi. ", "Hello! ", "Quick question: "),
    *("Excuse me. ", "Good morning. ", "One more thing. ", "Please help. "),
)
NEW_OPENINGS = ("Sorry to bother you. ", "Guten Tag!\n\n1. ")

Chat = list[dict[str, str]]


def chats_with(openings: tuple[str, ...]) -> list[Chat]:
    return [
        [{"role": "user", "content": opening + question}, {"role": "assistant", "content": answer}]
        for opening, (answer, questions) in itertools.product(openings, QUESTIONS_BY_ANSWER.items())
        for question in questions
    ]


def build(folder: Path) -> Path:
    """A step whose result is there already is not repeated."""
    data = folder / "chats.jsonl"
    rows = (json.dumps({"messages": chat}) for chat in chats_with(TRAINED_OPENINGS))
    data.write_text("\n".join(rows) + "\n")
    tuned = folder / "tuned"
    quantized = folder / "q4"
    steps = {
        tuned: ["finetune", MODEL, tuned, "--merge", "--answers-only", "--epochs=3", "--lr=1e-3"],
        quantized: [
            "quantize",
            tuned,
            quantized,
            "--recipe=Q4_K_M",
            "--samples=32",
            "--seq-len=128",
        ],
    }
    for result, arguments in steps.items():
        if not (result / "jaxoff.json").exists():
            command = [sys.executable, "-m", "jaxoff", *arguments, "--data", data]
            subprocess.run(command, stdout=sys.stderr, check=True)
    return quantized


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    export = build(folder)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chats = chats_with(NEW_OPENINGS)
    counts = dict.fromkeys(("trained_answers", "stopped", "same_prompt_tokens"), 0)
    with ollama.serve(folder) as server:
        server.create("tuned", export / "Modelfile")
        for seed, (question, answer) in enumerate(chats):
            options = {"seed": seed, "num_predict": 64}
            reply = server.post("chat", model="tuned", messages=[question], options=options)
            prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)
            counts["trained_answers"] += reply["message"]["content"] == answer["content"]
            counts["stopped"] += reply["done_reason"] == "stop"
            counts["same_prompt_tokens"] += reply["prompt_eval_count"] == len(prompt["input_ids"])
    print(json.dumps({"questions": len(chats)} | counts))


if __name__ == "__main__":
    main()
