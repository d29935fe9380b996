"""Tiny models of kinds that are not built in, and data for them."""

import io
import json
import wave

import numpy as np
import torch
import transformers
from PIL import Image

import jaxoff
from tests.tiny import BOS, EOS, PAD, TOKENS, VOCABULARY, randomized, tiny_tokenizer

# All their layers have one shape, so that the tests share what they compile.
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = SIZES | {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 128,
    "pad_token_id": PAD,
    "eos_token_id": EOS,
    "bos_token_id": BOS,
}
VISION = SIZES | {"image_size": 16, "patch_size": 4}
SEQ2SEQ = {
    "vocab_size": VOCABULARY,
    "d_model": 64,
    "pad_token_id": PAD,
    "eos_token_id": EOS,
    "bos_token_id": BOS,
    "decoder_start_token_id": BOS,
} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 64))
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
IMAGE_TOKEN = VOCABULARY - 1
_TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{% for p in m.content %}"
    "{{ IMAGE if p.type == 'image' else p.text }}{% endfor %}{% endfor %}"
)


def make(class_name, **settings):
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    return randomized(model_class(model_class.config_class(**settings)).eval())


def save(folder, class_name="Olmo2ForCausalLM", dtype=torch.float32, **settings):
    """A model that reads text."""
    make(class_name, **TEXT | settings).to(dtype).save_pretrained(folder)
    tiny_tokenizer("llama").save_pretrained(folder)
    return folder


def save_vit(folder):
    make("ViTForImageClassification", **VISION, num_labels=10).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder


def save_whisper(folder):
    settings = {"max_source_positions": 50, "max_target_positions": 128, "num_mel_bins": 16}
    model = make("WhisperForConditionalGeneration", **SEQ2SEQ | settings)
    model.generation_config.begin_suppress_tokens = None
    model.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1).save_pretrained(folder)
    transformers.WhisperTokenizer(vocab={"a": 0}, merges=[]).save_pretrained(folder)
    return folder


def save_llava(folder):
    text = transformers.LlamaConfig(**TEXT)
    vision = transformers.CLIPVisionConfig(**VISION)
    settings = {"image_token_index": IMAGE_TOKEN, "vision_feature_layer": -1}
    model = make(
        "LlavaForConditionalGeneration", text_config=text, vision_config=vision, **settings
    )
    model.save_pretrained(folder)
    tokenizer, token = _with_image_token()
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_TEMPLATE.replace("IMAGE", repr(token)),
        image_token=token,
    ).save_pretrained(folder)
    return folder


def save_gemma3(folder):
    """A built-in family with a tower."""
    text = transformers.Gemma3TextConfig(**TEXT, head_dim=16, num_key_value_heads=4)
    tokenizer, token = _with_image_token()
    opening, closing = tokenizer.convert_ids_to_tokens([IMAGE_TOKEN - 1, IMAGE_TOKEN - 2])
    names = {"image_token": token, "boi_token": opening, "eoi_token": closing}
    tokenizer.add_special_tokens({"additional_special_tokens": [token, opening, closing]})
    tokenizer._set_model_specific_special_tokens(names)
    make(
        "Gemma3ForConditionalGeneration",
        text_config=text,
        vision_config=transformers.SiglipVisionConfig(**VISION, vision_use_head=False),
        mm_tokens_per_image=4,
        image_token_index=IMAGE_TOKEN,
    ).save_pretrained(folder)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    template = _TEMPLATE.replace("IMAGE", repr(opening))
    transformers.Gemma3Processor(images, tokenizer, template, 4).save_pretrained(folder)
    return folder


def _with_image_token():
    tokenizer = tiny_tokenizer("gpt2")
    token = tokenizer.convert_ids_to_tokens(IMAGE_TOKEN)
    tokenizer.add_special_tokens({"additional_special_tokens": [token]})
    return tokenizer, token


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (20, 24, 3), np.uint8))


def save_pictures(folder, count=16, first=0):
    folder.mkdir()
    for number in range(first, first + count):
        picture(number).save(folder / f"{number}.png")
    return folder


def wav(seed, rate=8000, channels=1):
    """A second of noise, written by Python's own module."""
    samples = np.random.default_rng(seed).integers(-9000, 9000, rate * channels, np.int16)
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return data.getvalue()


def save_chats(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def config(**settings):
    return jaxoff.Config(**{"bits": 3, "effort": "fast", "data": TOKENS} | settings)


def logits_of(module, ids=TOKENS[:4]):
    with torch.no_grad():
        return module(torch.tensor(ids)).logits.float()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}
