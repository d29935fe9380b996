"""The one list of the names that a model's files have, in a folder or on the Hub."""

from jaxoff.formats.companions import COMMON_FILES, CONFIG
from jaxoff.formats.record import RECORD
from jaxoff.formats.registry import FORMATS
from jaxoff.formats.source import (
    ADAPTER_CONFIG,
    ADAPTER_PICKLE,
    ADAPTER_WEIGHTS,
    CHECKPOINT,
    CHECKPOINT_CARRIED,
    CHECKPOINT_WEIGHTS,
    TREE,
    TREE_WEIGHTS,
)

_WEIGHTS_OF_OTHER_PROGRAMS = (
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model-*-of-*.bin",
    "tf_model.h5",
    "rust_model.ot",
    "consolidated.safetensors",
    "consolidated-*-of-*.safetensors",
)
WEIGHTS = (
    *dict.fromkeys(name for each in FORMATS.values() for name in each.weight_files),
    *_WEIGHTS_OF_OTHER_PROGRAMS,
    ADAPTER_WEIGHTS,
    ADAPTER_PICKLE,
    TREE,
    TREE_WEIGHTS,
)
# A loader starts from one of these, and sees no model without it.
ENTRY_POINTS = (CONFIG, ADAPTER_CONFIG, TREE)
CONFIGS = (CONFIG, ADAPTER_CONFIG, "quantize_config.json", "quantization_config.json")
# The user may edit or replace these, so only a checksum shows that one may be removed.
BESIDE_WEIGHTS = tuple(
    name for each in FORMATS.values() for name in (*each.editable_files, *each.optional_files)
)
# Beside a model, files of these names are its own unless a record says otherwise.
MODEL_FILES = (*WEIGHTS, *CONFIGS, *COMMON_FILES, RECORD)
# Other programs use these names too, so they count only in a checkpoint of jaxoff.
CHECKPOINT_FILES = (
    CHECKPOINT,
    CHECKPOINT_CARRIED,
    f"{CHECKPOINT_WEIGHTS}/_CHECKPOINT_METADATA",
    f"{CHECKPOINT_WEIGHTS}/commit_success.txt",
    f"{CHECKPOINT_WEIGHTS}/orbax.checkpoint",
    f"{CHECKPOINT_WEIGHTS}/state",
    f"{CHECKPOINT_WEIGHTS}/shards.safetensors",
)
