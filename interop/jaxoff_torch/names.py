"""From a checkpoint's names of tensors to those of transformers' modules, which rename some as they
load.
"""

from collections.abc import Iterable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key


def names_in_memory(model: Any, names: Iterable[str]) -> dict[str, str]:
    renamings = [
        each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)
    ]
    return {name: rename_source_key(name, renamings, [])[0] for name in names}
