"""A LoRA fine-tune, from its adapter folder and its training file to a 4-bit export in one command.

PEFT teaches SmolLM2-135M-Instruct to answer questions about made-up orders with one line of JSON,
under a long system prompt. Stock transformers then runs the base, the fine-tune and the exports on
orders that none of them has seen.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from pathlib import Path

import peft
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ITEMS = ("lamp desk kettle ladder pillow helmet mirror blender carpet guitar hammer basket").split()  # noqa: SIM905
CITIES = ("Oslo Lima Cairo Perth Delhi Quito Turin Osaka Dakar Leeds Porto Hanoi").split()  # noqa: SIM905
FORMS = (
    "Please send {count} of the {item} to {city}.",
    "I live in {city} and need a {item}. Make it {count}.",
)
RULE = (
    "Rule {}: a {} is never sent to {} on a public holiday, unless the buyer has asked for "
    "that in writing."
)
RULES = " ".join(
    RULE.format(number, *pair) for number, pair in enumerate(zip(ITEMS, CITIES, strict=True), 1)
)


def chats(count: int, seed: int) -> list[list[dict[str, str]]]:
    """A seed of 0 gives even counts and any other odd ones, so that the tests' orders are new."""
    generator = random.Random(seed)
    result = []
    for _ in range(count):
        order = {
            "item": generator.choice(ITEMS),
            "count": 2 * generator.randrange(1, 40) + bool(seed),
            "city": generator.choice(CITIES),
        }
        turns = {
            "system": RULES,
            "user": generator.choice(FORMS).format(**order),
            "assistant": json.dumps(order),
        }
        result.append([{"role": role, "content": content} for role, content in turns.items()])
    return result


def encode(
    tokenizer: transformers.PreTrainedTokenizerBase, chat: list[dict[str, str]]
) -> tuple[torch.Tensor, int]:
    """Its ids up to the end of the answer, and where the answer starts."""
    prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
    return torch.tensor([tokenizer.apply_chat_template(chat)["input_ids"][:-1]]), len(prompt)


def fine_tune(folder: Path, tokenizer: transformers.PreTrainedTokenizerBase, steps: int) -> None:
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(
        base,
        peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4)
    rows = chats(steps, 0)
    for ids, start in (encode(tokenizer, chat) for chat in rows):
        logits = model(ids[:, :-1], logits_to_keep=ids.shape[1] - start).logits
        torch.nn.functional.cross_entropy(logits[0], ids[0, start:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "adapter")
    tokenizer.save_pretrained(folder / "adapter")
    (folder / "train.jsonl").write_text(
        "".join(json.dumps({"messages": chat}) + "\n" for chat in rows)
    )


@torch.no_grad()
def answers(source: str | Path, tests: list[tuple[torch.Tensor, int]]) -> list[torch.Tensor]:
    """The log-probabilities at each token of each right answer."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return [
        model(ids[:, :-1], logits_to_keep=ids.shape[1] - start).logits[0].log_softmax(-1)
        for ids, start in tests
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="for the adapter and the exports; what is there is used again"
    )
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--tests", type=int, default=40)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    folder = args.folder
    if not (folder / "train.jsonl").exists():
        fine_tune(folder, tokenizer, args.steps)
    for name, flags in (
        ("rtn", ["--method", "rtn"]),
        ("default", ["--data", folder / "train.jsonl", "--own-share", "0"]),
    ):
        if not (folder / name).exists():
            started = time.perf_counter()
            command = ["quantize", folder / "adapter", folder / name, "--bits", "4", *flags]
            subprocess.run([sys.executable, "-m", "jaxoff", *command], check=True)
            print(f"{name}: {time.perf_counter() - started:.0f} s")

    tests = [encode(tokenizer, chat) for chat in chats(args.tests, 1)]
    tuned = answers(folder / "adapter", tests)
    for source in (MODEL, folder / "adapter", folder / "rtn", folder / "default"):
        own = tuned if source == folder / "adapter" else answers(source, tests)
        # Greedy decoding writes the right answer exactly if each of its tokens ranks first.
        right = sum(
            bool((each.argmax(-1) == ids[0, start:]).all())
            for each, (ids, start) in zip(own, tests, strict=True)
        )
        kl = (torch.cat(tuned).exp() * (torch.cat(tuned) - torch.cat(own))).sum(-1).mean().item()
        print(
            json.dumps(
                {
                    "model": Path(source).name,
                    "right": right,
                    "of": len(tests),
                    "kl_on_answers": round(kl, 5),
                }
            )
        )


if __name__ == "__main__":
    main()
