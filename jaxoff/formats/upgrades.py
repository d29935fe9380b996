"""The versions of jaxoff's own files, and all that earlier releases stored otherwise.

The rest of the package knows only what this release writes. To change a stored format, add a
fixture of the present one to `tests/fixtures/`, and bring the old content up to date here. Raise
the version if an earlier release would misread the new content.

One upgrade lives elsewhere. Flax reads a serialized `QArray` without this layer, so
`quant/flax_state.py` has its version and its upgrade.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from jaxoff.formats.json_files import entries_of, read_versioned, write_json

JsonObject = dict[str, Any]
Array = TypeVar("Array")  # the command's help imports this module, and so must not wait for NumPy

# Raise it when the same command comes to mean another job, so that its user is told of the old one.
DEFAULTS_VERSION = 1

# Every release has put these into a report's settings. A file that a user wrote has fewer.
_IN_EVERY_REPORT = {
    "bits",
    "group_size",
    "symmetric",
    "method",
    "format",
    "samples",
    "seq_len",
    "seed",
    "rules",
    "training.epochs",
    "training.batch_size",
    "training.validation",
    "training.early_stop",
    "training.init",
    "training.loss",
    "training.units",
}


@dataclass(frozen=True)
class StoredFormat:
    """A JSON file that says which version it has."""

    version: int
    upgrade: Callable[[JsonObject], JsonObject] = dict

    def read(self, path: Path) -> JsonObject:
        """The content as this release would have written it. A newer version is refused."""
        return self.upgrade(read_versioned(path, self.version))

    def write(self, path: Path, content: JsonObject) -> None:
        write_json(path, {"version": self.version} | content)


def upgrade_record(record: JsonObject) -> JsonObject:
    """A record used to have no inventory, or the checksums of only some of its files.

    Its `weights` are then None, which says that the inventory is not whole.
    """
    return {"files": {}, "weights": None} | record


def upgrade_settings(settings: Mapping[str, Any]) -> JsonObject:
    """Add to a report's settings what its release did before there was a setting for it.

    The settings go by their paths, such as `training.epochs`. Those of a user's file stay as
    they are.
    """
    if not settings.keys() >= _IN_EVERY_REPORT:
        return dict(settings)
    # The first release added no text of the model's own to the data.
    return {"own_share": 0} | dict(settings)


def is_unrecorded_base(base: Path, adapter_config: Path) -> bool:
    """Whether the adapter beside the export `base` names it, perhaps from before a move.

    An adapter used to keep no record of the base that it wrote, so this is all that shows it.
    """
    named = entries_of(adapter_config).get("base_model_name_or_path")
    return Path(str(named)).name == base.name


def is_of_earlier_method(job: JsonObject) -> bool:
    """Whether a journal's `job.json` may be that of a job which no command finds any more.

    The first two releases chose samples, grids or methods otherwise, and recorded no `defaults`.
    """
    return bool(job.get("defaults", 0) < DEFAULTS_VERSION)


def has_unweighed_blocks(finished_blocks: int, has_weighing: bool) -> bool:
    """Whether a journal's blocks were fitted to tables that were rounded without data.

    The first release had no backward walk for the tables. Its blocks make up for the error of just
    those tables, so a job that it began goes on with them.
    """
    return finished_blocks > 0 and not has_weighing


def upgrade_training_state(
    progress: JsonObject, arrays: Sequence[Array]
) -> tuple[JsonObject, list[Array]]:
    """E2E-QP used to keep only its first and its best held-out loss, and no step's own.

    Its best values came before the optimizer's state, which ended with a second count of steps.
    """
    if "losses" in progress:
        return progress, list(arrays)
    step = progress["step"]
    checks = [(0, progress["loss_before"]), (step, progress["loss_after"])]
    best, *state, _ = arrays
    return {"step": step, "losses": [math.nan] * step, "checks": checks}, [*state, best]


RECORD_FORMAT = StoredFormat(1, upgrade_record)  # of jaxoff.json
CHECKPOINT_FORMAT = StoredFormat(1)  # of checkpoint.json
TREE_FORMAT = StoredFormat(1)  # of jaxoff-tree.json
