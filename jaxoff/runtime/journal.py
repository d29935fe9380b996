"""What a job has finished, on disk: what a rerun resumes from, and what a large result maps.

An entry is a safetensors file and then a JSON file with its checksum. Each appears by rename, so an
entry is either whole or absent, wherever the process dies.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

import jaxoff
from jaxoff.core import disk
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import BlockFitted
from jaxoff.core.filemap import read_mapped
from jaxoff.core.sizes import bytes_of
from jaxoff.formats.json_files import entries_of, json_digest, write_json
from jaxoff.formats.tensor_files import LazyTensor, map_tensors, write_tensors
from jaxoff.formats.upgrades import DEFAULTS_VERSION
from jaxoff.models.names import Leaves
from jaxoff.parallel import hosts
from jaxoff.quant.qarray import QArray, is_quantized, split_parts
from jaxoff.runtime.folders import JOB_FILE
from jaxoff.runtime.journal_files import adopt, commit, digest_of, mirror

JOURNAL_VERSION = 1
# Up to this size a result is held in memory, and not mapped from the journal.
SMALL_RESULT = 128 * 2**20
_SMALL_RESULT_IN_BUDGET = 16 * 2**20  # so that memory does not follow the depth
_RESULT_FILE = "result.json"
_STATES = ("state-0", "state-1")


class Journal:
    """In a folder that the caller holds."""

    def __init__(self, folder: Path, model: str | None, blocks: int) -> None:
        self.folder = folder
        self._older_state = 0
        self._job = entries_of(folder / JOB_FILE)
        self._job.update(
            version=JOURNAL_VERSION,
            model=model,
            blocks=blocks,
            jaxoff=jaxoff.__version__,
            defaults=DEFAULTS_VERSION,
        )
        commit(folder / JOB_FILE, lambda path: write_json(path, self._job))
        adopt(folder)
        if hosts.is_multiprocess():
            state = self.latest_state()
            steps = state[0]["step"] if state else 0
            mirror(
                folder, [len(self._whole_blocks(blocks)), steps, len(list(folder.glob("*.json")))]
            )
        self.blocks = self._whole_blocks(blocks)
        if len(self.blocks) < blocks:
            # Whatever follows a missing block was fitted on its output, which another machine makes
            # otherwise.
            for name in (
                _RESULT_FILE,
                *(f"{_block(index)}.json" for index in range(len(self.blocks), blocks)),
            ):
                disk.discard_work(folder / name)

    @property
    def computed_with(self) -> list[str]:
        return self._job.get("arithmetic", [])

    def record_compute(self, description: str, is_resumed: bool) -> list[str]:
        """A job may move to other hardware, so this is a list, and no part of the job's name.

        Returns it.
        """
        self._job["arithmetic"] = list(
            dict.fromkeys([*(self.computed_with if is_resumed else []), description])
        )
        commit(self.folder / JOB_FILE, lambda path: write_json(path, self._job))
        return self.computed_with

    def add_block(self, leaves: Leaves, figures: BlockFitted) -> None:
        """`leaves` are NumPy's."""
        layouts = {name: leaf.layout for name, leaf in leaves.items() if is_quantized(leaf)}
        facts = {"figures": asdict(figures), "grids": layouts}
        self._write_entry(_block(len(self.blocks)), split_parts(leaves, ":"), facts)
        self.blocks.append(figures)

    def block(self, index: int) -> Leaves:
        """Its leaves, mapped."""
        if (entry := self._whole_entry(_block(index))) is None:
            raise JaxoffError(
                f"{self.folder / _block(index)}.safetensors has changed since it was finished. "
                "Check the disk. The same command fits it again, and keeps the blocks before it."
            )
        leaves: Leaves = map_tensors(self.folder / f"{_block(index)}.safetensors", entry["sha256"])
        for name, layout in entry["grids"].items():
            keys = [key for key in leaves if key.startswith(f"{name}:")]
            leaves[name] = QArray.from_parts(
                {key.rpartition(":")[2]: leaves.pop(key) for key in keys}, **layout
            )
        return leaves

    def finished_leaves(self, has_host_budget: bool) -> Leaves:
        leaves = {
            name: leaf
            for index in range(len(self.blocks))
            for name, leaf in self.block(index).items()
        }
        # A map holds a file descriptor, and a sweep over small models would run out of them.
        most = _SMALL_RESULT_IN_BUDGET if has_host_budget else SMALL_RESULT
        return read_mapped(leaves) if sum(map(bytes_of, leaves.values())) <= most else leaves

    def has(self, name: str) -> bool:
        """Whether `once` has been at work on it."""
        return (self.folder / f"{name}.safetensors").exists()

    def once(self, name: str, make: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Arrays that take long to make, and that other hardware would make otherwise."""
        if not self.is_whole(name):
            self.write(name, make())
        return self._arrays(name)

    def is_whole(self, name: str) -> bool:
        return self._whole_entry(name) is not None

    def read(self, name: str) -> dict[str, np.ndarray] | None:
        return self._arrays(name) if self.is_whole(name) else None

    def write(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        self._write_entry(name, arrays, {})

    def save_state(self, progress: dict[str, Any], arrays: Sequence[np.ndarray]) -> None:
        """A training state, with its "step". Two entries take turns, so that one is
        always whole.
        """
        self._write_entry(
            _STATES[self._older_state],
            {str(at): array for at, array in enumerate(arrays)},
            progress,
        )
        self._older_state = 1 - self._older_state

    def latest_state(self) -> tuple[dict[str, Any], list[np.ndarray]] | None:
        entries = [
            (entry["step"], at, entry)
            for at, name in enumerate(_STATES)
            if (entry := self._whole_entry(name))
        ]
        if not entries:
            return None
        _, at, entry = max(entries)
        self._older_state, arrays = 1 - at, self._arrays(_STATES[at])
        del entry["sha256"]
        return entry, [arrays[str(index)] for index in range(len(arrays))]

    def _whole_blocks(self, most: int) -> list[BlockFitted]:
        blocks: list[BlockFitted] = []
        while len(blocks) < most and (entry := self._whole_entry(_block(len(blocks)))):
            blocks.append(BlockFitted(**entry["figures"]))
        return blocks

    def _arrays(self, name: str) -> dict[str, np.ndarray]:
        return {
            key: np.array(array)
            for key, array in map_tensors(self.folder / f"{name}.safetensors").items()
        }

    def result(self) -> dict[str, Any] | None:
        """What `finish` was given, if the job is finished."""
        return self._checked_json(_RESULT_FILE)

    def finish(self, result: dict[str, Any]) -> None:
        self._commit_json(_RESULT_FILE, result)

    def _write_entry(
        self, name: str, tensors: Mapping[str, np.ndarray], facts: dict[str, Any]
    ) -> None:
        lazy = {key: LazyTensor.of(tensor) for key, tensor in tensors.items()}
        commit(self.folder / f"{name}.safetensors", lambda path: write_tensors(path, lazy))
        self._commit_json(
            f"{name}.json", facts | {"sha256": digest_of(self.folder / f"{name}.safetensors")}
        )

    def _whole_entry(self, name: str) -> dict[str, Any] | None:
        entry = self._checked_json(f"{name}.json")
        tensors = self.folder / f"{name}.safetensors"
        return (
            entry if entry and tensors.is_file() and entry["sha256"] == digest_of(tensors) else None
        )

    def _commit_json(self, name: str, content: dict[str, Any]) -> None:
        commit(
            self.folder / name,
            lambda path: write_json(path, {"content": content, "sha256": json_digest(content)}),
        )

    def _checked_json(self, name: str) -> dict[str, Any] | None:
        stored = entries_of(self.folder / name)
        return (
            stored.get("content")
            if stored.get("sha256") == json_digest(stored.get("content"))
            else None
        )


def _block(index: int) -> str:
    return f"block-{index:05}"
