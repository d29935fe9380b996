"""What llama.cpp's library for pictures makes of a prompt with one.

None of its programs gives the embeddings or the logits, so this file is a program that does.
"""

import ctypes
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

PICTURE = -1  # It stands among the tokens for each of a picture's embeddings.
MARKER = "<__media__>"


class Reading(NamedTuple):
    tokens: np.ndarray
    embeddings: np.ndarray  # a row for each PICTURE
    last_logits: np.ndarray


def read(model, vision, prompt, picture, scratch):
    """`picture` has bytes, as [height, width, 3]. It goes where `prompt` has the MARKER."""
    np.save(scratch / "picture.npy", picture)
    command = [sys.executable, __file__, model, vision, prompt, scratch]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    return Reading(**np.load(scratch / "reading.npz"))


class Handle(ctypes.c_void_p):
    pass


class Settings(ctypes.Structure):
    """Larger than any of the library's, which only ever get their defaults."""

    _fields_ = (("bytes", ctypes.c_uint64 * 64),)


class VisionSettings(ctypes.Structure):
    _fields_ = (
        ("flags", ctypes.c_bool * 2),
        ("threads", ctypes.c_int),
        ("markers", ctypes.c_char_p * 2),
        ("flash_attention", ctypes.c_int),
        ("warmup", ctypes.c_bool),
        ("rest", Settings),
    )


class Text(ctypes.Structure):
    _fields_ = (("text", ctypes.c_char_p), ("add_special", ctypes.c_bool), ("parse", ctypes.c_bool))


def _write_reading(model_file, vision_file, prompt, scratch):
    library = ctypes.CDLL(Path(shutil.which("llama-debug")).resolve().parents[1] / "lib/libmtmd.so")
    integer = ctypes.c_int32
    floats = ctypes.POINTER(ctypes.c_float)

    def call(name, result, *arguments):
        (function := library[name]).restype = result
        return function(*arguments)

    call("llama_backend_init", None)
    defaults = call("llama_model_default_params", Settings)
    model = call("llama_model_load_from_file", Handle, model_file.encode(), defaults)
    defaults = call("llama_context_default_params", Settings)
    context = call("llama_init_from_model", Handle, model, defaults)
    call("llama_set_n_threads", None, context, 1, 1)
    settings = call("mtmd_context_params_default", VisionSettings)
    settings.threads = 1
    settings.flash_attention = 0  # It would round the keys and values to 16 bits.
    settings.warmup = False
    vision = call("mtmd_init_from_file", Handle, vision_file.encode(), model, settings)
    assert vision

    picture = np.load(Path(scratch, "picture.npy"))
    height, width, _ = picture.shape
    bitmap = call("mtmd_bitmap_init", Handle, width, height, picture.tobytes())
    chunks = call("mtmd_input_chunks_init", Handle)
    text = ctypes.byref(Text(prompt.encode(), True, True))
    assert call("mtmd_tokenize", integer, vision, chunks, text, ctypes.byref(bitmap), 1) == 0
    tokens = []
    embeddings = []
    model_width = call("llama_model_n_embd_inp", integer, model)
    for index in range(call("mtmd_input_chunks_size", integer, chunks)):
        chunk = call("mtmd_input_chunks_get", Handle, chunks, index)
        count = call("mtmd_input_chunk_get_n_tokens", integer, chunk)
        if call("mtmd_input_chunk_get_type", integer, chunk) == 0:
            unused = ctypes.byref(ctypes.c_size_t())
            ids = call("mtmd_input_chunk_get_tokens_text", ctypes.POINTER(integer), chunk, unused)
            tokens += ids[:count]
        else:
            assert call("mtmd_encode_chunk", integer, vision, chunk) == 0
            tokens += [PICTURE] * count
            embeddings += call("mtmd_get_output_embd", floats, vision)[: count * model_width]

    end = ctypes.byref(integer())
    arguments = (vision, context, chunks, 0, 0, 512, True, end)
    assert call("mtmd_helper_eval_chunks", integer, *arguments) == 0
    vocabulary = call("llama_model_get_vocab", Handle, model)
    vocab_size = call("llama_vocab_n_tokens", integer, vocabulary)
    np.savez(
        Path(scratch, "reading.npz"),
        tokens=tokens,
        embeddings=np.reshape(embeddings, (-1, model_width)),
        last_logits=call("llama_get_logits_ith", floats, context, -1)[:vocab_size],
    )


if __name__ == "__main__":
    _write_reading(*sys.argv[1:])
