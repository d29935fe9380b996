"""From a checkpoint's config to one of transformers' own classes, built without any weights."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.model_classes import class_name_in
from jaxoff.formats.own_code import own_classes, own_code_error
from jaxoff.models.assets import Assets
from jaxoff_torch.engine.failures import explaining, quietly

# Some of these may name a kernel on the Hub, which transformers would fetch and run.
_CHOOSING_CODE = ("attn_implementation", "experts_implementation", "auto_map", "kernel_config")
# For a config that names no class, the first of these that has its type gives one.
_CLASSES_BY_TYPE = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)


def class_for(config: Mapping[str, Any], holder: str, ignore_code: bool, is_export: bool) -> Any:
    """`holder` says in messages where the config is from. `is_export`: jaxoff wrote it."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        remedy = "A newer transformers may."
        if own_classes(config):
            remedy += " The checkpoint's own code is never run."
        raise JaxoffError(
            f"{holder} has the model_type {model_type!r}, which neither jaxoff nor transformers "
            f"{transformers.__version__} knows. {remedy}"
        )
    name = class_name_in(config)
    if not name or (own_classes(config) and not hasattr(transformers, name)):
        name = next((each[model_type] for each in _CLASSES_BY_TYPE if model_type in each), "")
    with explaining(f"transformers cannot import the class {name!r} of {holder}"):
        found = getattr(transformers, name, None) if isinstance(name, str) else None
        is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    if not is_model:
        raise JaxoffError(
            f"{holder} is of the class {name!r}, which transformers {transformers.__version__} "
            'does not have. Correct "architectures" in its config.json.'
        )
    if (own := own_classes(config)) and not ignore_code and not is_export:
        # transformers has since taken in many models under the names that they came with.
        if name not in (each.rpartition(".")[2] for each in own):
            raise own_code_error(holder, own[0], name)
        message = f"{holder} has code of its own, which jaxoff never runs."
        warnings.warn(
            f"{message} It is taken for transformers' {name}.", JaxoffWarning, stacklevel=1
        )
    return found


def empty_model(model_class: Any, config: Mapping[str, Any], holder: str) -> Any:
    """In float32, on the meta device."""
    with explaining(f"transformers cannot build {holder} from its config"), quietly():
        parsed = parse_config(model_class, config)
        with torch.device("meta"):
            # Only this way of running experts multiplies by one at a time.
            model = model_class._from_config(
                parsed, dtype=torch.float32, experts_implementation="eager"
            )
    return model.eval().requires_grad_(False)


def parse_config(model_class: Any, config: Mapping[str, Any]) -> Any:
    with Assets().in_folder(without_code(config)) as folder:
        return model_class.config_class.from_pretrained(folder)


def without_code(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: without_code(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if not any(word in str(key) for word in _CHOOSING_CODE)
    }
