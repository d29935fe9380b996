"""Running llama.cpp on a file.

As a program, it prints T5's logits: none of llama.cpp's own programs gives those of an
encoder-decoder.
"""

import ctypes
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

INSTALLED = shutil.which("llama-debug")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def whole_output(*command, ending):
    """Some programs print through a thread for which they do not wait, so on a busy machine half of
    their runs lose the last of it.
    """
    for _ in range(30):
        printed = run(*command).strip()
        if printed.endswith(ending):
            break
    return printed


def tokens_and_last_logits(file, text):
    """With float32 keys and values, so that a dense model is exact."""
    options = [
        "-t",
        "1",
        "-c",
        "64",
        "-fit",
        "off",
        "-fa",
        "off",
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        "--no-warmup",
        "--no-escape",
    ]
    run(
        "llama-debug",
        "-m",
        file,
        "-p",
        text,
        *options,
        "--save-logits",
        "--logits-output-dir",
        file.parent,
    )
    stem = file.parent / f"llamacpp-{file.stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)


def tokens(file, text):
    (path := file.parent / "text.txt").write_bytes(text.encode())
    printed = run("llama-tokenize", "-m", file, "-f", path, "--ids", "--log-disable", "--no-escape")
    return list(map(int, printed.strip("[]\n").split(",")))


def stop_tokens(file):
    """From the list that it logs as it loads a vocabulary."""
    command = ["llama-tokenize", "-m", file, "-p", "a", "--ids"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {int(token) for token in re.findall(r"EOG token += (\d+)", log)}


def last_decoder_logits(file, prompt, target, vocab_size):
    printed = run(
        sys.executable,
        __file__,
        file,
        *(",".join(map(str, ids)) for ids in (prompt, target, [vocab_size])),
    )
    return np.array(printed.split(), np.float32)


def _print_decoder_logits(file, prompt, target, vocab_size):
    class Settings(ctypes.Structure):
        """Larger than any of the library's, which only ever get their defaults."""

        _fields_ = (("bytes", ctypes.c_uint64 * 64),)

    class Batch(ctypes.Structure):
        _fields_ = (("count", ctypes.c_int32), ("arrays", ctypes.c_void_p * 6))

    class Handle(ctypes.c_void_p):
        pass

    library = ctypes.CDLL(Path(INSTALLED).resolve().parents[1] / "lib" / "libllama.so")

    def call(name, result, *arguments):
        (function := library[f"llama_{name}"]).restype = result
        return function(*arguments)

    call("backend_init", None)
    model = call(
        "model_load_from_file", Handle, file.encode(), call("model_default_params", Settings)
    )
    context = call("init_from_model", Handle, model, call("context_default_params", Settings))
    call("set_n_threads", None, context, 1, 1)
    for step, listed in (("encode", prompt), ("decode", target)):
        ids = (ctypes.c_int32 * (listed.count(",") + 1))(*map(int, listed.split(",")))
        assert call(step, ctypes.c_int32, context, call("batch_get_one", Batch, ids, len(ids))) == 0
    print(*call("get_logits_ith", ctypes.POINTER(ctypes.c_float), context, -1)[: int(vocab_size)])


if __name__ == "__main__":
    _print_decoder_logits(*sys.argv[1:])
