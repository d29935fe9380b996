"""`flax_model.msgpack`, as transformers 4 wrote it.

Each of its kernels is the transpose of PyTorch's weight.
"""

from pathlib import Path
from typing import Any

import numpy as np
from flax import serialization

from jaxoff.core import disk
from jaxoff.core.errors import JaxoffError
from jaxoff.formats.base import Grids
from jaxoff.formats.dense import Dense
from jaxoff.formats.json_files import write_json
from jaxoff.formats.tensor_files import Modules, check_file
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import flatten, is_kernel_name, nest, torch_name
from jaxoff.models.params import Params

FLAX_WEIGHTS = "flax_model.msgpack"


class Flax(Dense):
    name = "flax"
    weight_files = (FLAX_WEIGHTS,)
    in_peft = False

    def holds(self, architecture: Architecture) -> bool:
        return architecture.torch_class.loaders.flax

    def check(self, architecture: Architecture, grids: Grids) -> None:
        if not self.holds(architecture):
            raise JaxoffError(
                f"The format 'flax' is FlaxGPT2's, and this is a {architecture.model_type} model."
            )
        architecture.check_predicts_tokens("the format 'flax'")

    def loading_line(self, params: Params, location: str, vision_stem: str | None = None) -> str:
        model_class = f"Flax{params.architecture.torch_class.name}"
        return f"{model_class}.from_pretrained({location!r})  # transformers 4"

    def write_files(
        self,
        folder: Path,
        params: Params,
        modules: Modules,
        config: dict[str, Any],
        shard_bytes: int,
    ) -> None:
        architecture = params.architecture
        tensors = {name: lazy for module in modules for name, lazy in module.items()}
        values = {
            name: np.asarray(tensors[torch_name(name)].make()) for name in architecture.chain.shapes
        }
        tree = nest(
            {
                architecture.names.in_class(name): value.T if is_kernel_name(name) else value
                for name, value in values.items()
            }
        )
        disk.create_with(
            folder / FLAX_WEIGHTS, serialization.msgpack_serialize(tree, in_place=True)
        )
        write_json(folder / "config.json", config)


def read_msgpack(path: Path) -> dict[str, np.ndarray]:
    """By PyTorch's names, in memory. msgpack holds data only."""
    check_file(path)
    try:
        leaves = flatten(serialization.msgpack_restore(path.read_bytes()))
    except (ValueError, TypeError, LookupError, SyntaxError, RecursionError) as error:
        raise JaxoffError(
            f"{path} is cut off or damaged ({error}). Download or copy it again."
        ) from error
    if not all(isinstance(leaf, np.ndarray) for leaf in leaves.values()):
        raise JaxoffError(f"{path} is not a Flax model: expected nested dicts of arrays.")
    return {torch_name(name): x.T if is_kernel_name(name) else x for name, x in leaves.items()}
