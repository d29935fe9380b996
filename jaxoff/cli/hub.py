"""`--push-to-hub`: the checks before the work, and commits of the model's own files."""

import shlex
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from jaxoff.core.errors import JaxoffError


class Repo:
    """`name` is OWNER/NAME.

    It held `files` before the work, and `record`, if that may be a ladder's. `continued` is the
    identity of the ladder that the job's folder held then.
    """

    def __init__(
        self,
        name: str,
        files: Collection[str],
        record: Mapping[str, Any] | None = None,
        continued: str | None = None,
    ) -> None:
        self.name = name
        self._files = set(files)
        self._record = record or {}
        self._continued = continued
        self._uploaded: dict[str, tuple[int, int]] = {}  # each file's inode and time of change

    def push(self, folder: Path, subfolders: Sequence[str]) -> str:
        """Returns the repository's address.

        Of several processes all call it, and the first one uploads.
        """
        from huggingface_hub import HfApi

        from jaxoff.parallel.hosts import run_on_first

        api = HfApi()
        run_on_first(lambda: self._commit(api, folder, subfolders))
        return f"{api.endpoint}/{self.name}"

    def _commit(self, api: Any, folder: Path, subfolders: Sequence[str]) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        from jaxoff.formats.adapter_base import published_config
        from jaxoff.formats.ladder_folder import identity_in
        from jaxoff.formats.record import ladder_contents
        from jaxoff.formats.source import ADAPTER_CONFIG

        paths = (path for part in ("", *subfolders) for path in _own_files(folder / part))
        own = sorted(path.relative_to(folder).as_posix() for path in paths)
        # A loader would take an older model's weights or chat template for part of this one.
        older = set(_model_files(self._files, subfolders))
        if not self._record.get("identity") == self._continued == identity_in(folder):
            older |= self._files.intersection(ladder_contents(self._record))
        stale = sorted(older.difference(own))
        stamps = {name: _stamp_of(folder / name) for name in own}
        contents: dict[str, Path | bytes] = {
            name: folder / name for name in own if stamps[name] != self._uploaded.get(name)
        }
        if ADAPTER_CONFIG in own:
            contents[ADAPTER_CONFIG] = published_config(folder / ADAPTER_CONFIG)
        try:
            with _explain_failure(f"The upload to {self.name} failed", f"{folder} is complete."):
                api.create_repo(self.name, private=True, exist_ok=True)
                added = [CommitOperationAdd(name, content) for name, content in contents.items()]
                operations = [*map(CommitOperationDelete, stale), *added]
                api.create_commit(self.name, operations, commit_message="Upload with jaxoff")
        except JaxoffError as error:
            retry = self._prepare_retry(folder, contents, stale)
            raise JaxoffError(f"{error} To try again: {retry}") from error
        self._files.difference_update(stale)
        self._uploaded = stamps

    def _prepare_retry(
        self, folder: Path, contents: Mapping[str, Path | bytes], stale: Sequence[str]
    ) -> str:
        """The commands that make the same upload. What is only in memory gets a file for them."""
        from jaxoff.core import disk

        upload = ["hf", "upload", self.name]
        whole = [*upload, str(folder), ".", "--private"]
        commands = [whole]
        for name, content in contents.items():
            if isinstance(content, Path):
                whole.append(f"--include={name}")
                continue
            copy = folder / f"{name}.published"
            disk.replace_work_file(copy, partial(disk.create_with, content=content))
            commands.append([*upload, str(copy), name])
        whole += [f"--delete={name}" for name in stale]
        return " && ".join(map(shlex.join, commands))


def check_repo(name: str | None, overwrite: bool, identity: str | None = None) -> Repo | None:
    """That the name is valid, the token may write there, and no model is in the way.

    A ladder of that `identity` is not in the way, but goes on. It changes nothing on the Hub.
    """
    if name is None:
        return None
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
    from huggingface_hub.utils import validate_repo_id

    from jaxoff.formats.record import ladder_contents

    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise JaxoffError(
            f"--push-to-hub is {name!r}; expected OWNER/NAME, or NAME. {error}"
        ) from error
    if get_token() is None:
        raise JaxoffError(
            "--push-to-hub needs a token that may write. Run `hf auth login`, or set HF_TOKEN."
        )
    api = HfApi()
    remedy = "Check the connection and the token, or leave out --push-to-hub."
    with _explain_failure("The Hub did not confirm the token", remedy):
        account = api.whoami()
    name = name if "/" in name else f"{account['name']}/{name}"
    _check_may_write(account, name)
    with _explain_failure(f"The Hub did not list {name}", remedy):
        try:
            files = tuple(each.rfilename for each in api.model_info(name).siblings or ())
        except RepositoryNotFoundError:
            files = ()
    with _explain_failure(f"The Hub did not give the record of {name}", remedy):
        record = _ladder_record(api, name, files)
    goes_on = identity is not None and record.get("identity") == identity
    holds_model = _model_files(files, ()) or any(file.endswith(".gguf") for file in files)
    holds_model = holds_model or ladder_contents(record)
    if holds_model and not (overwrite or goes_on):
        raise JaxoffError(
            f"{name} already holds a model. Choose another repository, or pass --overwrite."
        )
    return Repo(name, files, record, identity)


def _ladder_record(api: Any, name: str, files: Sequence[str]) -> dict[str, Any]:
    """The repository's record, if it has weights that only a record can show to be jaxoff's."""
    from jaxoff.formats.json_files import entries_of
    from jaxoff.formats.record import RECORD

    others = set(files).difference(_model_files(files, ()))
    if RECORD not in files or not any(x.endswith((".gguf", ".safetensors")) for x in others):
        return {}
    with tempfile.TemporaryDirectory() as cache:
        return entries_of(Path(api.hf_hub_download(name, RECORD, cache_dir=cache)))


def _stamp_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def _check_may_write(account: dict[str, Any], name: str) -> None:
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise JaxoffError(
            "The token may only read. For --push-to-hub, log in with one that may write."
        )
    owners = [account["name"], *(each["name"] for each in account.get("orgs", ()))]
    if name.partition("/")[0].lower() not in map(str.lower, owners):
        raise JaxoffError(
            f"--push-to-hub is {name!r}; expected an owner that the token has: {', '.join(owners)}."
        )


def _own_files(folder: Path) -> set[Path]:
    from jaxoff.formats.replacing import owned_paths

    return set(filter(Path.is_file, owned_paths(folder)))


def _model_files(names: Iterable[str], subfolders: Sequence[str]) -> list[str]:
    """Those of a repository's files that are certain to be a model's."""
    from jaxoff.formats.model_files import MODEL_FILES
    from jaxoff.models.assets import matches

    patterns = [
        *MODEL_FILES,
        *(f"{part}/{pattern}" for part in subfolders for pattern in MODEL_FILES),
    ]
    return [name for name in names if matches(name, patterns)]


@contextmanager
def _explain_failure(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    # Its HTTP client, its storage client and its own checks share no narrower class.
    except Exception as error:
        raise JaxoffError(f"{what} ({' '.join(str(error).split())}). {remedy}") from error
