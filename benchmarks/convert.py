"""Write a model as a 16-bit GGUF file by llama.cpp's own converter, of which auto-round carries a
copy.
"""

import argparse
import json
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gguf
from huggingface_hub import snapshot_download


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    folder = Path(args.model)
    if not folder.is_dir():
        folder = Path(
            snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
        )
    sys.path.insert(
        0, str(Path(find_spec("auto_round").origin).parent / "export" / "export_to_gguf")
    )
    from conversion import get_model_class

    # Granite's module names it, and gguf 0.19 lacks it.
    if not hasattr(gguf.MODEL_ARCH, "GRANITE_SWITCH"):
        gguf.MODEL_ARCH.GRANITE_SWITCH = None
    config = json.loads((folder / "config.json").read_text())
    family = get_model_class(config["architectures"][0])

    class Converter(family):
        model_arch = family.model_arch

        def get_tensors(self) -> Any:
            """It fails on the masks that old checkpoints hold."""
            return (
                (name, tensor)
                for name, tensor in super().get_tensors()
                if not name.endswith(".attn.bias")
            )

    # With the config as it is stored: transformers 5 renames keys that the converter looks for.
    Converter(folder, gguf.LlamaFileType.MOSTLY_F16, args.out, hparams=config).write()


if __name__ == "__main__":
    main()
