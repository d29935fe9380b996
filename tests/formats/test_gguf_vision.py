"""A multimodal model's vision file: in llama.cpp, and among an export's other files."""

import base64
import io
import json
import re
import shlex
import shutil
from typing import NamedTuple

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file, save_file

import jaxoff
from jaxoff import Config, JaxoffError, JaxoffWarning
from jaxoff.formats.gguf import GGUF
from jaxoff.formats.loading import load_shapes
from jaxoff.models.families import FAMILIES
from jaxoff.models.multimodal import Multimodal
from tests.formats import llama_cpp, mtmd
from tests.formats.ollama import needs_ollama
from tests.formats.test_gguf import VOCABULARY, needs_llama_cpp, trained_tokenizer
from tests.formats.test_gguf_families import FAMILIES as TEXT_SETTINGS
from tests.formats.test_multimodal import AUTO
from tests.tiny import case, edit_json, randomized, relative_error, stock, tiny_config, torch_logits

pytestmark = [
    pytest.mark.filterwarnings("ignore:Do not run this model in Ollama"),
    pytest.mark.filterwarnings("ignore:GGUF cannot say all that this tokenizer does"),
    pytest.mark.filterwarnings("ignore:Gemma 4's pictures need a later"),
]
VISION = "mmproj-model.gguf"
PROMPT = f"the Work{mtmd.MARKER}shall be"
IMAGE_TOKEN = VOCABULARY - 1
COLOURS = {"image_mean": [0.3, 0.5, 0.6], "image_std": [0.2, 0.4, 0.7], "do_normalize": True}
SIZES = {"hidden_size": 32, "intermediate_size": 64}
BLOCKS = SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP = BLOCKS | {"image_size": 16, "patch_size": 4, "layer_norm_eps": 1e-2}


class Tiny(NamedTuple):
    """A picture of `shape` is one that neither llama.cpp nor the processor resizes."""

    text_family: str
    config: dict
    processor: str
    processor_settings: dict
    tokens: list
    shape: tuple


_IDEFICS3 = Tiny(
    "llama",
    {"vision_config": SIGLIP, "scale_factor": 2, "pad_token_id": 0},
    "Idefics3",
    {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}}
    | {"do_image_splitting": False},
    ["<fake_token_around_image>", "<global-img>", "\n\n"],
    (16, 16),
)
_QWEN = Tiny(
    "qwen3_5_text",
    {
        "vision_config": SIZES
        | {"depth": 2, "num_heads": 2, "out_hidden_size": 64}
        | {"patch_size": 2, "num_position_embeddings": 36}
    },
    "Qwen2VL",
    {"patch_size": 2, "size": {"shortest_edge": 16, "longest_edge": 1024}},
    ["<|vision_start|>", "<|vision_end|>"],
    (12, 12),
)
TINY = {
    "gemma3": Tiny(
        "gemma3_text",
        {"vision_config": SIGLIP, "mm_tokens_per_image": 4},
        "Gemma3",
        {"size": {"height": 16, "width": 16}, "rescale_factor": 1 / 200},
        ["<start_of_image>", "<end_of_image>"],
        (16, 16),
    ),
    "gemma4": Tiny(
        "gemma4_text",
        {
            "vision_config": BLOCKS
            | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2}
            | {"position_embedding_size": 40, "pooling_kernel_size": 2}
            | {"use_clipped_linears": True, "standardize": True}
        },
        "Gemma4",
        {"patch_size": 2, "pooling_kernel_size": 2, "do_normalize": False},
        ["<|image>", "<image|>"],
        (56, 80),
    ),
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3._replace(processor="SmolVLM"),
    "mistral3": Tiny(
        "ministral3",
        {
            "vision_config": BLOCKS
            | {"model_type": "pixtral", "image_size": 16, "patch_size": 2, "hidden_act": "silu"},
            "multimodal_projector_bias": True,
        },
        "Pixtral",
        {"patch_size": {"height": 2, "width": 2}, "size": {"longest_edge": 16}},
        ["[IMG_BREAK]", "[IMG_END]"],
        (12, 16),
    ),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN._replace(text_family="qwen3_5_moe_text"),
}


def processor_of(kind, **changes):
    tiny = TINY[kind]
    processor_class = getattr(transformers, f"{tiny.processor}ImageProcessorPil")
    return processor_class(**COLOURS | tiny.processor_settings | changes)


def save_source(folder, kind, text_family=None):
    tiny = TINY[kind]
    text_family = text_family or tiny.text_family
    settings = TEXT_SETTINGS[text_family] | {"rms_norm_eps": 1e-5, "vocab_size": VOCABULARY}
    if kind == "gemma3":
        settings["sliding_window"] = 32  # Within a picture, the two count a window differently.
    text_config = tiny_config(text_family, **settings).to_dict()
    config = transformers.AutoConfig.for_model(kind, text_config=text_config, **tiny.config)
    config.image_token_id = IMAGE_TOKEN
    torch.manual_seed(0)
    model = randomized(AUTO.from_config(config))
    for name, buffer in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            buffer.uniform_(0.5, 1)
            # Build 9222 clips in place, so layers that read one input must clip it alike.
            if re.search(r"\.(q|k|v|gate|up)_proj\.input", name):
                buffer.fill_(0.7)
            if name.endswith("min"):
                buffer.neg_()
        elif name.endswith(("std_bias", "std_scale")):
            buffer.normal_()
    model.save_pretrained(folder)
    tokenizer = trained_tokenizer("gpt-2")
    tokenizer.add_tokens(tiny.tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    processor_of(kind).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    """Tests that change a checkpoint take a copy."""
    root = tmp_path_factory.mktemp("sources")
    return lambda kind: root / kind if (root / kind).exists() else save_source(root / kind, kind)


def picture_of(shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


def in_llama_cpp(out, picture, scratch):
    return mtmd.read(out / "model.gguf", out / VISION, PROMPT, picture, scratch)


def in_transformers(source, kind, tokens, picture, **processor_changes):
    """What the language model reads at the picture's places among `tokens`, and the last logits."""
    model = stock(source, AUTO).float()
    is_picture = tokens == mtmd.PICTURE
    ids = np.where(is_picture, IMAGE_TOKEN, tokens)
    inputs = processor_of(kind, **processor_changes)(Image.fromarray(picture), return_tensors="pt")
    inputs.pop("num_crops", None)
    inputs.pop("num_soft_tokens_per_image", None)
    if kind == "mistral3":  # A token ends each row of four but the last.
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        ids[np.flatnonzero(is_picture)[4::5]] = tokenizer.convert_tokens_to_ids("[IMG_BREAK]")
    elif kind == "gemma3":
        inputs["token_type_ids"] = torch.tensor(is_picture[None]).long()
    elif kind.startswith("qwen"):
        inputs["mm_token_type_ids"] = torch.tensor(is_picture[None]).long()
    read = {}
    model.get_decoder().register_forward_pre_hook(
        lambda _, __, keywords: read.update(keywords), with_kwargs=True
    )
    with torch.no_grad():
        logits = model(input_ids=torch.tensor(ids[None]), **inputs).logits
    return read["inputs_embeds"][0, is_picture].numpy(), logits[0, -1].numpy()


def directions(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def tensors_in(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


def test_every_multimodal_family_is_tried():
    assert TINY.keys() == {name for name, x in FAMILIES.items() if issubclass(x, Multimodal)}


@needs_llama_cpp
@pytest.mark.parametrize(
    "kind", [case(kind, in_ci=kind not in ("smolvlm", "qwen3_5_moe")) for kind in TINY]
)
def test_llama_cpp_reads_a_picture_as_transformers_does(source_of, tmp_path, kind):
    source = source_of(kind)
    params = jaxoff.load(source)
    out = jaxoff.export(params, tmp_path / "out", "gguf")
    picture = picture_of(TINY[kind].shape)
    reading = in_llama_cpp(out, picture, tmp_path)
    embeddings, logits = in_transformers(source, kind, reading.tokens, picture)
    if kind == "gemma4":  # Build 9222 has the last norm in the wrong place, which changes lengths.
        assert relative_error(directions(reading.embeddings), directions(embeddings)) < 3e-3
    else:
        assert relative_error(reading.embeddings, embeddings) < 2e-3
        assert relative_error(reading.last_logits, logits) < 5e-3
    tokens, logits = llama_cpp.tokens_and_last_logits(out / "model.gguf", "the Work shall be")
    expected = torch_logits(stock(source, AUTO), input_ids=tokens[None].astype(int))
    assert relative_error(logits, expected[0, -1]) < 3e-3
    assert 0 <= GGUF().vision_bytes(params) - (out / VISION).stat().st_size < 8192
    assert jaxoff.load(out).config["model_type"] == TINY[kind].text_family


@needs_llama_cpp
def test_llama_cpp_cuts_the_processors_tiles(source_of, tmp_path):
    """The settings are where a processor saves them today, which counts for more."""
    source = shutil.copytree(source_of("idefics3"), tmp_path / "source")
    tiled = {"do_image_splitting": True, "size": {"longest_edge": 48}}
    settings = json.loads(processor_of("idefics3", **tiled).to_json_string())
    (source / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    out = jaxoff.export(jaxoff.load(source), tmp_path / "out", "gguf")
    picture = picture_of((32, 48))
    reading = in_llama_cpp(out, picture, tmp_path)
    embeddings, _ = in_transformers(source, "idefics3", reading.tokens, picture, **tiled)
    assert len(embeddings) == 4 * (6 + 1)
    # The whole picture comes last, and each shrinks it by its own filter.
    assert relative_error(reading.embeddings[:-4], embeddings[:-4]) < 2e-3


@needs_llama_cpp
@pytest.mark.parametrize("kind", [case(x, in_ci=x == "gemma3") for x in TINY])
def test_a_tower_in_bfloat16_stays_so(source_of, tmp_path, kind):
    source = shutil.copytree(source_of(kind), tmp_path / "source")
    stock(source, AUTO).bfloat16().save_pretrained(tmp_path / "narrow")
    shutil.copy(tmp_path / "narrow" / "model.safetensors", source)
    out = jaxoff.export(jaxoff.load(source), tmp_path / "out", "gguf")
    assert tensors_in(out / VISION)["v.blk.1.ffn_down.weight"].tensor_type.name == "BF16"
    picture = picture_of(TINY[kind].shape)
    reading = in_llama_cpp(out, picture, tmp_path)
    embeddings, _ = in_transformers(source, kind, reading.tokens, picture)
    assert relative_error(directions(reading.embeddings), directions(embeddings)) < 0.03


def ask_ollama(ollama, name, **fields):
    options = {"num_thread": 1, "num_ctx": 512, "num_predict": 1, "temperature": 2}
    fields |= {"model": name, "raw": True, "logprobs": True, "top_logprobs": 20}
    # It reports nothing where it draws a part of a character.
    answers = (ollama.post("generate", options=options | {"seed": x}, **fields) for x in range(50))
    likeliest = next(each for each in answers if "logprobs" in each)["logprobs"][0]["top_logprobs"]
    return [each["logprob"] for each in likeliest]


@pytest.mark.slow
@needs_llama_cpp
@needs_ollama
@pytest.mark.parametrize(
    ("kind", "text_family"),
    [case("idefics3", "llama", in_ci=True), case("mistral3", "mistral", in_ci=False)],
)
def test_ollama_reads_a_picture_by_a_lone_files_modelfile(ollama, tmp_path, kind, text_family):
    source = save_source(tmp_path / "source", kind, text_family)
    file = jaxoff.export(jaxoff.load(source), tmp_path / "mine.gguf")
    ollama.create(kind, tmp_path / "mine.Modelfile")
    picture = picture_of(TINY[kind].shape)
    Image.fromarray(picture).save(png := io.BytesIO(), "png")
    prompt = PROMPT.replace(mtmd.MARKER, "[img-0]")
    actual = ask_ollama(
        ollama, kind, prompt=prompt, images=[base64.b64encode(png.getvalue()).decode()]
    )
    tokens = mtmd.read(file, tmp_path / "mmproj-mine.gguf", PROMPT, picture, tmp_path).tokens
    _, logits = in_transformers(source, kind, tokens, picture)
    expected = torch.tensor(logits).log_softmax(-1).topk(20).values
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.slow
@needs_ollama
@pytest.mark.parametrize("kind", [case(x, in_ci=False) for x in ("gemma4", "qwen3_5")])
def test_ollamas_own_engine_takes_only_text(ollama, source_of, tmp_path, kind):
    out = jaxoff.export(jaxoff.load(source_of(kind)), tmp_path / "out", "gguf")
    ollama.create(kind, out / "Modelfile")
    assert len(ask_ollama(ollama, kind, prompt="the Work")) == 20
    (out / "Both").write_text(f"FROM ./model.gguf\nFROM ./{VISION}\n")
    ollama.create(f"{kind}-both", out / "Both")
    with pytest.raises(AssertionError, match="unable to load model"):
        ask_ollama(ollama, f"{kind}-both", prompt="the Work")


def test_the_modelfile_leaves_it_out_for_ollamas_own_engine(source_of, tmp_path):
    params = jaxoff.load(source_of("gemma3"))
    assert "mmproj" not in (jaxoff.export(params, tmp_path, "gguf") / "Modelfile").read_text()
    assert "takes only text" in GGUF().runtime_remarks(params)["Ollama"]


def test_a_ladders_modelfiles_and_card_name_the_one_file(source_of, tmp_path):
    params = jaxoff.load(source_of("idefics3"))
    cfg = jaxoff.Config(method="rtn")
    (size,) = jaxoff.quantize_ladder(params, tmp_path, cfg, recipes=["Q8_0"]).sizes
    (vision,) = tmp_path.rglob("mmproj*")
    lines = (tmp_path / f"{size.stem}.Modelfile").read_text().splitlines()
    assert lines[:2] == [f"FROM ./{size.file}", f"FROM ./{vision.name}"]
    assert f"-m {size.file} --mmproj {vision.name}" in (tmp_path / "README.md").read_text()


def test_a_tower_that_is_published_in_fp8_is_decoded(source_of, tmp_path):
    source = shutil.copytree(source_of("idefics3"), tmp_path / "source")
    layer = "model.vision_model.encoder.layers.1.mlp.fc1"
    tensors = {name: torch.tensor(x) for name, x in load_file(source / "model.safetensors").items()}
    codes = (100 * tensors[f"{layer}.weight"]).to(torch.float8_e4m3fn)
    scales = torch.linspace(0.01, 0.02, len(codes))[:, None]
    tensors |= {f"{layer}.weight": codes, f"{layer}.weight_scale": scales}
    safetensors.torch.save_file(tensors, source / "model.safetensors")
    edit_json(source / "config.json", quantization_config={"quant_method": "fbgemm_fp8"})
    out = jaxoff.export(jaxoff.load(source), tmp_path / "out", "gguf")
    written = tensors_in(out / VISION)["v.blk.1.ffn_up.weight"].data
    np.testing.assert_allclose(written, (codes.float() * scales).numpy(), rtol=1e-6)


def test_the_token_between_rows_comes_from_a_quantized_table(source_of, tmp_path):
    params = jaxoff.load(source_of("mistral3"))
    out = jaxoff.export(
        jaxoff.quantize(params, Config.from_recipe("Q8_0", method="rtn")), tmp_path / "out"
    )
    table = tensors_in(out / "model.gguf")["token_embd.weight"]
    assert table.tensor_type.name == "Q8_0"
    token = params.tokenizer.convert_tokens_to_ids("[IMG_BREAK]")
    row = gguf.dequantize(table.data, table.tensor_type)[token]
    np.testing.assert_array_equal(tensors_in(out / VISION)["v.token_embd.img_break"].data, row)


def files_of_line(line):
    program, model_flag, model, vision_flag, vision = shlex.split(line)
    assert (program, model_flag, vision_flag) == ("llama-cli", "-m", "--mmproj")
    return model, vision


def test_it_lies_beside_a_folders_file_a_split_one_and_a_lone_one(source_of, tmp_path):
    params = jaxoff.load(source_of("idefics3"))
    out = jaxoff.export(params, tmp_path / "out", "gguf")
    for folder in (out, jaxoff.export(params, tmp_path / "split", "gguf", split_size="200KB")):
        line = (folder / "README.md").read_text().split("```\n")[1].strip()
        model, vision = files_of_line(line)
        assert (tmp_path / model).is_file()
        assert tmp_path / vision == folder / VISION
        assert (folder / VISION).read_bytes() == (out / VISION).read_bytes()
    assert "-00001-of-" in model

    lone = jaxoff.export(params, tmp_path / "lone" / "my model.gguf")
    vision = lone.with_name("mmproj-my model.gguf")
    assert files_of_line(GGUF().loading_line(params, str(lone))) == (str(lone), str(vision))
    assert vision.read_bytes() == (out / VISION).read_bytes()
    assert jaxoff.load(lone.parent).config["model_type"] == "llama"
    with pytest.raises(JaxoffError, match="only a vision tower"):
        jaxoff.load(vision)
    lone.unlink()
    lone.with_suffix(".Modelfile").unlink()
    with pytest.raises(JaxoffError, match="mmproj-my model.gguf exists"):
        jaxoff.export(params, lone)


def test_overwriting_removes_ours_and_keeps_a_users_own(source_of, tmp_path):
    params = jaxoff.load(source_of("idefics3"))
    out = jaxoff.export(params, tmp_path / "out", "gguf")
    text_only = jaxoff.load(jaxoff.export(params, tmp_path / "other", "gguf"))
    jaxoff.export(text_only, out, "gguf", overwrite=True)
    assert not list(out.glob("*mmproj*"))
    (out / VISION).write_bytes(b"mine")
    with pytest.warns(JaxoffWarning, match=VISION):
        jaxoff.export(params, out, "gguf", overwrite=True)
    assert sorted(path.read_bytes()[:4] for path in out.glob("*mmproj*")) == [b"GGUF", b"mine"]


def test_it_needs_room_and_counts_toward_no_size(source_of, tmp_path, monkeypatch):
    source = source_of("idefics3")
    cfg = Config.from_recipe("Q8_0", method="rtn")
    planned = jaxoff.plan(source, cfg)
    assert "--mmproj" in planned.runtime_notes["llama.cpp"]
    result = jaxoff.quantize(jaxoff.load(source), cfg)
    result.report.settings["max_size"] = planned.output_bytes
    out = jaxoff.export(result, tmp_path / "out", "gguf")
    assert planned.output_bytes - (out / "model.gguf").stat().st_size < 4096

    usage = shutil.disk_usage(tmp_path)
    free = planned.output_bytes + (out / VISION).stat().st_size - 1
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))
    with pytest.raises(JaxoffError, match="free"):
        jaxoff.export(result, tmp_path / "full", "gguf")


def test_a_plan_knows_its_size_before_the_weights_are_there(source_of, tmp_path):
    source = shutil.copytree(source_of("gemma4"), tmp_path / "source")
    size = GGUF().vision_bytes(jaxoff.load(source))
    (source / "model.safetensors").unlink()
    assert GGUF().vision_bytes(load_shapes(source)) == size > 0


def test_an_audio_tower_is_said_to_be_left_out(source_of, tmp_path):
    source = shutil.copytree(source_of("gemma4"), tmp_path / "source")
    edit_json(source / "config.json", audio_config={"model_type": "gemma4_audio"})
    with pytest.warns(JaxoffWarning, match="leaves out the audio tower"):
        out = jaxoff.export(jaxoff.load(source), tmp_path / "out", "gguf")
    assert "leaves out the audio tower" in (out / "README.md").read_text()
    assert (out / VISION).is_file()


def in_config(part, **changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        edit_json(folder / "config.json", **{part: config[part] | changes} if part else changes)

    return edit


def in_processor(**changes):
    return lambda folder: edit_json(folder / "preprocessor_config.json", **changes)


def without_tensors(word):
    def kept(tensors):
        return {name: each for name, each in tensors.items() if word not in name}

    return lambda folder: edit_tensors(folder, kept)


def with_other_sections(folder):
    rope = json.loads((folder / "config.json").read_text())["text_config"]["rope_parameters"]
    in_config("text_config", rope_parameters=rope | {"mrope_section": [3, 1, 0]})(folder)


FAULTS = [
    (
        "idefics3",
        lambda x: (x / "preprocessor_config.json").unlink(),
        "Add the preprocessor_config",
    ),
    ("idefics3", lambda x: trained_tokenizer("gpt-2").save_pretrained(x), "token <fake_token"),
    ("idefics3", without_tensors("layers.1.layer_norm2.bias"), "has no .*layer_norm2.bias"),
    ("qwen3_5", without_tensors("visual"), "has no visual.patch_embed"),
    ("idefics3", in_processor(image_std=[0.5, 0, 0.5]), "expected three positive numbers"),
    ("idefics3", in_processor(image_mean="grey"), "image_mean is 'grey'"),
    ("idefics3", in_processor(image_processor_type="Mine"), "expected Idefics3ImageProcessor"),
    ("idefics3", in_processor(max_image_size={"longest_edge": 8}), "max_image_size"),
    ("idefics3", in_processor(do_resize=False), "do_resize is False"),
    ("idefics3", in_config("vision_config", hidden_act="relu"), "hidden_act is 'relu'"),
    ("idefics3", in_config("vision_config", intermediate_size=32), "would swap the two layers"),
    ("idefics3", in_config("vision_config", intermediate_size=96), r"calls for \(96, 32\)"),
    ("idefics3", in_config(None, scale_factor=3), "scale_factor is 3"),
    ("gemma3", in_config(None, mm_tokens_per_image=9), "mm_tokens_per_image is 9"),
    ("gemma4", in_config("vision_config", num_key_value_heads=1), "num_key_value_heads is 1"),
    ("gemma4", in_config("vision_config", rope_parameters={"rope_theta": 5}), "rope_theta is 5"),
    ("mistral3", in_config(None, vision_feature_layer=-2), "vision_feature_layer is -2"),
    ("mistral3", in_config("text_config", rms_norm_eps=1e-3), "rms_norm_eps, 0.001"),
    ("qwen3_5", with_other_sections, "mrope_section is"),
]


@pytest.mark.parametrize(("kind", "damage", "reason"), FAULTS, ids=[x[2] for x in FAULTS])
def test_a_tower_that_llama_cpp_would_misread_is_left_out(
    source_of, tmp_path, kind, damage, reason
):
    source = shutil.copytree(source_of(kind), tmp_path / "source")
    damage(source)
    params = jaxoff.load(source)
    with pytest.warns(JaxoffWarning, match=f"leaves out the vision tower.*{reason}"):
        out = jaxoff.export(params, tmp_path / "out", "gguf")
    assert [path.name for path in out.glob("*.gguf")] == ["model.gguf"]
    card = (out / "README.md").read_text()
    assert "leaves out the vision tower" in card
    assert "mmproj" not in card


def test_that_is_said_before_the_work(source_of, tmp_path):
    source = shutil.copytree(source_of("idefics3"), tmp_path / "source")
    (source / "preprocessor_config.json").unlink()
    with pytest.warns(JaxoffWarning, match="leaves out the vision tower"):
        planned = jaxoff.plan(source, Config.from_recipe("Q8_0", method="rtn"))
    assert "takes only text" in planned.runtime_notes["llama.cpp"]
