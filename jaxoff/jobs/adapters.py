"""What the jobs that make LoRA adapters share: which layers get one, how it is saved with or
without its base, and the line that loads it.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.formats.adapter_base import BASE_NAME, TrainedOn
from jaxoff.formats.base import Format, own_runtimes
from jaxoff.formats.companions import CONFIG
from jaxoff.formats.destination import check_destination, stage_files
from jaxoff.formats.exporting import Fetch, checked_export, run_export, write_export
from jaxoff.formats.json_files import entries_of, read_json
from jaxoff.formats.loading import load
from jaxoff.formats.peft import Adapter
from jaxoff.formats.registry import DENSE, FORMATS, choose_format, warn_of_format
from jaxoff.formats.replacing import check_base
from jaxoff.formats.source import ADAPTER_CONFIG, BASE_FOLDER
from jaxoff.jobs.arguments import match_globs
from jaxoff.models.architecture import Architecture
from jaxoff.models.assets import GENERATION_CONFIG, find_files
from jaxoff.models.chain import StageChain
from jaxoff.models.params import Params, grids_of
from jaxoff.parallel import hosts
from jaxoff.quant.grids.base import Grid
from jaxoff.runtime.identity import model_digest

GRID_FIELDS = tuple(each.name for each in fields(Config) if each.metadata.get("panel") == "Grid")
_TORCH_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # PEFT could open no other base


def target_layers(chain: StageChain, targets: str | Sequence[str]) -> list[str]:
    layers = match_globs(chain.layers, targets, "targets")
    stacked = [layer for layer in layers if layer in chain.expert_layers]
    if stacked and list(targets) != ["*"]:
        raise JaxoffError(
            f"targets matches {stacked[0]}, an expert's layer, whose adapter PEFT would not load."
        )
    return [layer for layer in layers if layer not in chain.expert_layers]


def check_saving(base: Params, folder: Path, format: str, overwrite: bool) -> bool:
    """Raise, before any training, what `save_adapter` would for an adapter of `base`.

    Returns whether the base will be written with it.
    """
    format = base_format(format, base.architecture, grids_of(base))
    stored = _load_if_stored(base, model_digest(base))
    if hosts.gather_values(stored is not None)[0]:
        hosts.run_on_first(lambda: check_destination(folder, base.assets.folders, overwrite, 0))
        return False
    hosts.run_on_first(lambda: _checked_base_export(base, folder, format, overwrite))
    return True


def save_adapter(
    adapter: Adapter, base: Params, digest: str, folder: Path, format: str, overwrite: bool
) -> None:
    """The adapter names the place that holds just these base weights, whose `model_digest` is
    `digest`. Where there is none, the base is written too, in `format`.
    """
    stored = _load_if_stored(base, digest)
    # The first process writes, so its files decide.
    if not hosts.gather_values(stored is not None)[0]:
        save_with_base(adapter, base, folder, format, overwrite)
        return

    def write() -> None:
        assert stored is not None
        check_destination(folder, base.assets.folders, overwrite, 0)
        name, revision = _name_of(base.assets.folders[0])
        trained_on = TrainedOn.elsewhere(stored, name, folder)
        with stage_files(folder) as staging:
            adapter.write_files(staging, base.assets, name, revision, trained_on)

    hosts.run_on_first(write)


def save_with_base(
    adapter: Adapter,
    base: Params,
    folder: Path,
    format: str,
    overwrite: bool,
    is_shifted: bool = False,
) -> None:
    """The base goes into a subfolder, which the adapter names.

    The two arrive together or not at all.
    """
    format = base_format(format, base.architecture, grids_of(base))
    base_folder = folder / BASE_FOLDER

    def write(fetch: Fetch) -> None:
        chosen = _checked_base_export(base, folder, format, overwrite)
        warn_of_format(format, base.architecture, grids_of(base))
        with stage_files(folder) as staging:
            (staging / BASE_FOLDER).mkdir()
            write_export(staging / BASE_FOLDER, base, chosen, fetch, BASE_FOLDER, for_peft=True)
            # A format may round what it holds, so the fingerprint is that of the files.
            written = load(staging / BASE_FOLDER, ignore_code=True)
            trained_on = TrainedOn.inside(written, is_shifted)
            adapter.write_files(staging, base.assets, str(base_folder.resolve()), None, trained_on)

    run_export(base, write)


def base_format(name: str, architecture: Architecture, grids: Mapping[str, Grid]) -> str:
    """The name of a format in which PEFT finds the layers' weights. "auto" falls back on dense."""
    chosen = choose_format(name, architecture, grids or None)
    has_quantized_tables = not grids.keys() <= architecture.chain.layers
    if name == "auto" and has_quantized_tables and not chosen.holds_tables:
        return DENSE.name
    obstacle = chosen.peft_obstacle(architecture, grids)
    if obstacle is None and chosen is not DENSE:
        return name
    if obstacle is not None and name != "auto":
        raise JaxoffError(obstacle)
    return DENSE.name


def peft_line(folder: Path, base: Params) -> str:
    """The code that opens the saved adapter of `base` in PEFT, for more training.

    PEFT's own AutoPeftModel would take the text-only class of a multimodal checkpoint, and cannot
    wrap the layers that transformers leaves packed. So the line opens the base itself.
    """
    config = read_json(folder / ADAPTER_CONFIG)
    name = config[BASE_NAME]
    arguments = repr(name)
    base_folder = Path(name)
    if config["revision"] is not None:
        arguments += f", revision={config['revision']!r}"
        base_folder = base.assets.folders[0]
    model = _base_in_torch(base, base_folder, arguments)
    line = f"model = PeftModel.from_pretrained({model}, {str(folder)!r}, is_trainable=True)"
    # A fine-tune may have added stop tokens, and PEFT reads only the base's.
    stops = entries_of(folder / GENERATION_CONFIG).get("eos_token_id")
    if stops and stops != entries_of(base_folder / GENERATION_CONFIG).get("eos_token_id"):
        settings = f"GenerationConfig.from_pretrained({str(folder)!r})"
        line += f"; model.get_base_model().generation_config = {settings}"
    return line


def _base_in_torch(base: Params, folder: Path, arguments: str) -> str:
    """The code that opens the files of `base` as a model whose layers PEFT can wrap.

    `arguments` name them for `from_pretrained`.
    """
    config = read_json(folder / CONFIG)
    quantization = config.get("quantization_config")
    by_transformers = f"AutoModel{base.architecture.torch_class.auto_suffix}.from_pretrained"
    if not quantization:
        return f"{by_transformers}({arguments})"
    # A model that is published in FP8 or MXFP4 has no grids.
    if grids := grids_of(base):
        stored = FORMATS[quantization["quant_method"]]
        is_wrappable = quantization.get("dequantize") or stored.stays_packed_in_peft
        if is_wrappable and stored.peft_obstacle(base.architecture, grids) is None:
            return f"{by_transformers}({arguments})"
        if "jaxoff_torch" in own_runtimes(grids) and not quantization.get("kv_cache_scheme"):
            return f"jaxoff_torch.load({str(folder)!r})"
    if "auto_map" in config:
        arguments += ", ignore_code=True"
    return f"jaxoff_torch.to_torch(jaxoff.load({arguments}))"


def _checked_base_export(base: Params, folder: Path, format: str, overwrite: bool) -> Format:
    check_destination(folder, base.assets.folders, overwrite, 0)
    check_base(folder)
    return checked_export(base, folder / BASE_FOLDER, format, overwrite=True)


def _load_if_stored(base: Params, digest: str) -> Params | None:
    """The model in the folder from which `base` was read, if it has these very weights.

    `Params` remember their folder through quantizing and any other change, so only the weights can
    tell.
    """
    folders = base.assets.folders
    if len(folders) != 1 or not find_files(folders[0], _TORCH_WEIGHTS):
        return None
    with suppress(JaxoffError):
        stored = load(folders[0], ignore_code=True)
        if grids_of(stored) == grids_of(base) and model_digest(stored) == digest:
            return stored
    return None


def _name_of(folder: Path) -> tuple[str, str | None]:
    """A Hub id with its commit, or else the folder's path."""
    # The Hub's cache has models--OWNER--NAME/snapshots/COMMIT.
    kind, *hub_id = folder.parent.parent.name.split("--")
    if kind == "models" and folder.parent.name == "snapshots":
        return "/".join(hub_id), folder.name
    return str(folder), None
