"""Images and audio as data."""

import base64
import io
import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import jaxoff_torch
from jaxoff import JaxoffError
from jaxoff.data.media import Medium, split_media
from tests.interop.engine import models
from tests.interop.engine.models import config, picture, save_chats, save_pictures, wav

FLAGS = "--bits", 3, "--effort", "fast", "--seq-len", 24


def figures_of(run, model, reference, data):
    code, printed, log = run("evaluate", model, "--reference", reference, "--data", data, "--json")
    assert code == 0, log
    return json.loads(printed)


def quantize(run, source, out, *flags):
    """Returns the names of the quantized layers."""
    code, printed, log = run("quantize", source, out, *FLAGS, *flags, "--json")
    assert code == 0, log
    blocks = json.loads(printed)["report"]["blocks"]
    return {name: figures for block in blocks for name, figures in block["layers"].items()}


def chat(*parts, **columns):
    question = {"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}
    return {"messages": [question, {"role": "assistant", "content": "Noise."}]} | columns


def test_a_vision_transformer_is_fitted_on_a_folder_and_measured_by_its_classes(run, tmp_path):
    source = models.save_vit(tmp_path / "vit")
    quantize(run, source, tmp_path / "solved", "--data", save_pictures(tmp_path / "seen", 48))
    quantize(run, source, tmp_path / "rounded", "--method", "rtn")
    unseen = save_pictures(tmp_path / "unseen", first=100)
    solved, rounded = (figures_of(run, tmp_path / x, source, unseen) for x in ("solved", "rounded"))
    assert solved["kl"] < rounded["kl"]

    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "solved")
    inputs = processor([picture(seed) for seed in range(100, 116)], return_tensors="pt")
    auto = transformers.AutoModelForImageClassification
    with torch.no_grad():
        own, exact = (
            auto.from_pretrained(each)(**inputs).logits.log_softmax(-1)
            for each in (tmp_path / "solved", source)
        )
    assert solved["kl"] == pytest.approx(
        float((exact.exp() * (exact - own)).sum(-1).mean()), rel=1e-2
    )
    code, _, log = run("quantize", source, tmp_path / "out")
    assert code == 2 and "--data FOLDER" in log


def test_whisper_writes_its_own_transcripts(run, tmp_path):
    source = models.save_whisper(tmp_path / "whisper")
    (clips := tmp_path / "clips").mkdir()
    for seed in range(8):
        (clips / f"{seed}.wav").write_bytes(wav(seed))
    layers = quantize(run, source, tmp_path / "solved", "--data", clips)
    assert len(layers) == 16 and all("output_error" in each for each in layers.values())
    quantize(run, source, tmp_path / "rounded", "--method", "rtn")
    solved, rounded = (figures_of(run, tmp_path / x, source, clips) for x in ("solved", "rounded"))
    assert solved["kl"] < rounded["kl"]
    code, _, log = run(
        "quantize", source, tmp_path / "out", "--data", save_pictures(tmp_path / "png")
    )
    assert code == 2 and "is an image, which this" in log


def test_a_tower_is_fitted_if_the_data_passes_it(run, tmp_path):
    source = models.save_llava(tmp_path / "llava")
    pictures = save_pictures(tmp_path / "pictures", 8)
    layers = quantize(run, source, tmp_path / "seeing", "--data", pictures, "--samples", 8)
    assert len(layers) == 26 and all("output_error" in each for each in layers.values())
    assert len(quantize(run, source, tmp_path / "blind", "--method", "rtn")) == 14
    rows = [chat({"type": "image", "path": f"pictures/{number}.png"}) for number in range(4)]
    chats = save_chats(tmp_path / "chats.jsonl", rows)
    figures = figures_of(run, tmp_path / "seeing", source, chats)
    assert figures["kl"] > 0 and figures["tokens"] == 4 * len("[u]What?[a]Noise."[1:])


def test_a_built_in_family_takes_images_and_its_tower_goes_by_a_rule(run, tmp_path):
    source = models.save_gemma3(tmp_path / "gemma")
    data = "--data", save_pictures(tmp_path / "pictures", 8), "--own-share", 0
    assert not any("vision" in name for name in quantize(run, source, tmp_path / "text", *data))
    layers = quantize(run, source, tmp_path / "both", *data, "--rule", "*vision_tower*:bits=8")
    tower = [each for name, each in layers.items() if "vision" in name]
    assert len(tower) == 12 and all(x["bits"] == 8 and "output_error" in x for x in tower)
    assert len(json.loads(run("inspect", tmp_path / "both", "--json")[1])["quantized_layers"]) == 26


def test_chats_name_their_images_in_any_usual_way(tmp_path):
    picture(0).save(file := tmp_path / "a b.png")
    inline = "data:image/png;base64," + base64.b64encode(file.read_bytes()).decode()
    rows = [
        chat({"type": "image", "image": "a b.png"}),
        chat({"type": "image", "url": f"file://{file}"}),
        chat({"type": "image_url", "image_url": {"url": inline}}),
        chat({"type": "image"}, images=[str(file)]),
    ]
    path = tmp_path / "chats.jsonl"
    path.write_text("\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    in_memory = chat({"type": "image", "image": picture(0)})
    items, rest = split_media([path, in_memory, "plain text"])
    assert rest == ["plain text"]
    assert [item.media[0].read_image().tobytes() for item in items] == [picture(0).tobytes()] * 5


def test_a_folder_gives_its_pictures_as_a_viewer_shows_them(tmp_path):
    (tmp_path / "deeper").mkdir()
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "deeper" / "clear.PNG")
    exif = Image.Exif()
    exif[0x0112] = 6  # it is to be turned
    picture(0).save(tmp_path / "turned.jpg", exif=exif)
    (tmp_path / "._turned.jpg").write_bytes(b"what macOS leaves")
    (tmp_path / "labels.txt").write_text("noise")
    clear, turned = (item.read_image() for item in split_media(tmp_path)[0])
    assert clear.getpixel((0, 0)) == (255, 255, 255)
    assert turned.size == picture(0).size[::-1]


def test_audio_comes_in_one_channel_at_the_models_rate(tmp_path):
    import soundfile

    tone = np.sin(2 * np.pi * 440 * np.arange(44100) / 44100)
    soundfile.write(path := tmp_path / "tone.flac", np.stack([tone, 0 * tone], axis=1), 44100)
    expected = 0.5 * np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)
    read = Medium("audio", path, "").read_audio(16000)
    np.testing.assert_allclose(read[100:-100], expected[100:-100], atol=0.01)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("https://example.invalid/a.png", "fetches no URL"),
        ("missing.png", "No such file"),
        ("cut.png", "cannot be read as an image"),
        (None, "expected a file"),
    ],
)
def test_an_image_that_cannot_be_read_is_named(tmp_path, source, message):
    picture(0).save(whole := io.BytesIO(), "png")
    (tmp_path / "cut.png").write_bytes(whole.getvalue()[:200])
    chats = save_chats(tmp_path / "chats.jsonl", [chat({"type": "image", "image": source})])
    with pytest.raises(JaxoffError, match=f"chats.jsonl, item 1.*{message}"):
        jaxoff_torch.quantize(models.save_llava(tmp_path / "llava"), config(data=chats))
