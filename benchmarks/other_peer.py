"""llm-compressor's GPTQ on any model's inputs, for `other_models.py`, in the peers' environment."""

import json
import sys
from pathlib import Path

import torch
import transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier


def main() -> None:
    folder = Path(sys.argv[1])
    settings = json.loads((folder / "peer.json").read_text())
    model_class = getattr(transformers, settings["class"])
    model = model_class.from_pretrained(settings["model"], dtype=torch.float32)
    samples = torch.load(folder / "samples.pt")
    grid = {"type": "int", "symmetric": False, "strategy": "group", "observer": "mse"}
    grid |= {"num_bits": settings["bits"], "group_size": settings["group_size"]}
    groups = {"group_0": {"targets": settings["layers"], "weights": grid}}
    oneshot(
        model=model,
        processor=transformers.AutoProcessor.from_pretrained(settings["model"]),
        dataset=torch.utils.data.DataLoader(samples, batch_size=None),
        recipe=GPTQModifier(config_groups=groups, dampening_frac=settings["damping"]),
        num_calibration_samples=len(samples),
        # Its tracing cannot enter a tower beside a language model, so it then takes one pass.
        pipeline="basic" if hasattr(model.config, "vision_config") else "independent",
    )
    rounded = {name: model.get_submodule(name).weight.data for name in settings["layers"]}
    torch.save(rounded, folder / "rounded.pt")


if __name__ == "__main__":
    main()
