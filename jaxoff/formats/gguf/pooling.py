"""An embedding model's pooling: one key in GGUF, and a few files in sentence-transformers."""

import json
from typing import Any

from jaxoff.core.errors import JaxoffError
from jaxoff.models.assets import MODULES
from jaxoff.models.gguf.metadata import Metadata
from jaxoff.models.params import Params

_POOLINGS = {
    "mean": "MEAN",
    "mean_tokens": "MEAN",
    "cls": "CLS",
    "cls_token": "CLS",
    "lasttoken": "LAST",
}
# By GGUF's numbers, the flags that every version of sentence-transformers reads.
_FLAGS = {1: "pooling_mode_mean_tokens", 2: "pooling_mode_cls_token", 3: "pooling_mode_lasttoken"}
_MODULE_PATHS = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def pooling_metadata(params: Params) -> dict[str, Any]:
    """llama.cpp normalizes an embedding by itself."""
    from gguf import PoolingType

    files = params.assets.files
    modes = list[str]()
    try:
        for module in json.loads(files.get(MODULES, b"[]")):
            if (kind := module["type"].rpartition(".")[2]) == "Pooling":
                config = json.loads(files[f"{module['path']}/config.json"])
                flagged = (
                    key
                    for key, value in config.items()
                    if value and key.startswith("pooling_mode_")
                )
                named = config.get("pooling_mode") or [
                    key.removeprefix("pooling_mode_") for key in flagged
                ]
                modes += [named] if isinstance(named, str) else named
            elif kind not in ("Transformer", "Normalize"):
                raise JaxoffError(
                    f"The format 'gguf' cannot hold the {kind} module that the model's {MODULES} "
                    "names."
                )
    except (KeyError, TypeError, AttributeError) as error:
        raise JaxoffError(
            f"The model's {MODULES}, or its pooling, is incomplete: {error!r}."
        ) from error
    if len(modes) > 1 or not set(modes) <= _POOLINGS.keys():
        raise JaxoffError(
            f"The format 'gguf' cannot hold the pooling {modes}; expected mean, cls or lasttoken."
        )
    return {"pooling_type": PoolingType[_POOLINGS[modes[0]]]} if modes else {}


def pooling_files(metadata: Metadata) -> dict[str, bytes]:
    """The files that give llama.cpp's embedding. `metadata` has the architecture's prefix."""
    pooling = metadata.size("pooling_type", 0, least=0)
    if pooling not in _FLAGS:
        return {}
    modules = []
    for index, (kind, path) in enumerate(_MODULE_PATHS.items()):
        module_class = f"sentence_transformers.models.{kind}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": module_class})
    config = {"word_embedding_dimension": metadata.size("embedding_length")}
    config |= {flag: number == pooling for number, flag in _FLAGS.items()}
    return {
        MODULES: json.dumps(modules).encode(),
        f"{_MODULE_PATHS['Pooling']}/config.json": json.dumps(config).encode(),
    }
