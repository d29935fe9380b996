"""From images, audio and chats to a model's inputs, through its own processor."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from jaxoff.core.errors import JaxoffError
from jaxoff.data.media import Item, MediaChat, Medium
from jaxoff.models.tasks import IGNORED
from jaxoff_torch.engine.batches import Batch
from jaxoff_torch.engine.failures import explaining, quietly
from jaxoff_torch.engine.model import TorchModel

# A chat model is asked these in turn about an image or a clip that comes alone.
_QUESTIONS = {
    "image": (
        "Describe this image in detail.",
        "What is shown here, and what is it used for?",
        "List the objects and the colours that you see.",
        "Write a short story about this picture.",
    ),
    "audio": ("Transcribe this recording.", "What can be heard here?"),
}
_PLACEHOLDERS = ("image_token_id", "audio_token_id")


def processed(model: TorchModel, items: Sequence[Item], seed: int) -> Iterator[Batch]:
    """A sample for each, in an order that the seed decides."""
    shuffled = random.Random(seed).sample(list(items), len(items))
    for number, item in enumerate(shuffled):
        if isinstance(item, Medium) and getattr(model.processor, "chat_template", None):
            questions = _QUESTIONS[item.kind]
            message = {"role": "user", "content": [item, questions[number % len(questions)]]}
            item = MediaChat([message], item.where)
        with explaining(f"The model's processor refuses {item.where}"), quietly():
            sample = _alone(model, item) if isinstance(item, Medium) else _chat(model, item)
        yield sample


def _alone(model: TorchModel, medium: Medium) -> Batch:
    processor = model.processor
    part = "image_processor" if medium.kind == "image" else "feature_extractor"
    reader = getattr(processor, part, processor)
    _check_takes(model, medium, reader)
    if medium.kind == "audio":
        rate = reader.sampling_rate
        inputs = reader(medium.read_audio(rate), sampling_rate=rate, return_tensors="pt")
    elif model.reads_tokens:
        inputs = processor(images=medium.read_image(), text="", return_tensors="pt")
    else:
        inputs = reader(images=medium.read_image(), return_tensors="pt")
    return Batch(dict(inputs), awaits_answer=model.generates, joins=_has_plain_rows(inputs))


def _chat(model: TorchModel, chat: MediaChat) -> Batch:
    processor = model.processor

    def part_of(part: str | Medium) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if part.kind == "image":
            _check_takes(model, part, getattr(processor, "image_processor", None))
            return {"type": "image", "image": part.read_image()}
        _check_takes(model, part, getattr(processor, "feature_extractor", None))
        return {
            "type": "audio",
            "audio": part.read_audio(processor.feature_extractor.sampling_rate),
        }

    messages = [each | {"content": list(map(part_of, each["content"]))} for each in chat.messages]
    awaits_answer = messages[-1]["role"] != "assistant" and model.generates
    inputs = processor.apply_chat_template(
        messages,
        add_generation_prompt=awaits_answer,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    labels = torch.nn.functional.pad(inputs["input_ids"][:, 1:], (0, 1), value=IGNORED)
    for key in _PLACEHOLDERS:
        if isinstance(token := getattr(model.module.config, key, None), int):
            labels[labels == token] = IGNORED
    return Batch(dict(inputs), (), labels, awaits_answer, joins=_has_plain_rows(inputs))


def _check_takes(model: TorchModel, medium: Medium, reader: Any) -> None:
    if not hasattr(reader, "sampling_rate" if medium.kind == "audio" else "preprocess"):
        raise JaxoffError(
            f"{medium.where} is {'an image' if medium.kind == 'image' else 'audio'}, which this "
            f"{model.class_name} does not take."
        )


def _has_plain_rows(inputs: Mapping[str, Any]) -> bool:
    return all(torch.is_tensor(each) and each.shape[:1] == (1,) for each in inputs.values())
