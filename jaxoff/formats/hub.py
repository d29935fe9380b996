"""Fetching a model's files from the Hugging Face Hub, or finding them in its cache."""

import glob
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.formats.companions import ADAPTER_CONFIG, CONFIG
from jaxoff.models.assets import GENERATION_CONFIG, VOCABULARIES, find_files

_USUAL_SETTINGS = ("tokenizer_config.json", "chat_template.jinja", GENERATION_CONFIG)


def download(
    hub_id: str, revision: str | None, patterns: Sequence[str], may_lack: bool = True
) -> Path:
    """The folder of the snapshot, with the files that match.

    With `may_lack`, take what the cache has if the Hub cannot be reached. Other clients fetch only
    the files that they read.
    """
    folder = _download_snapshot(hub_id, revision, patterns, may_lack)
    if not _is_listed(hub_id, folder):
        unknown = _fetch_by_name(hub_id, folder, patterns)
        if may_lack:
            _warn_of_unknown(hub_id, folder, unknown)
    return folder


def _is_listed(hub_id: str, folder: Path) -> bool:
    """Without a listing of the repository, the client takes whatever the cache has for whole."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        get_cached_repo_tree(hub_id, revision=folder.name)
    except errors.CachedRepoTreeNotFoundError:
        return False
    return True


def _fetch_by_name(hub_id: str, folder: Path, patterns: Sequence[str]) -> list[str]:
    """Ask for each file, as transformers does. Returns those for which the Hub gave no answer."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    names = [name for name in patterns if name == glob.escape(name)]
    # The cache also remembers the files that the repository does not have.
    waiting = [
        name for name in names if try_to_load_from_cache(hub_id, name, revision=folder.name) is None
    ]
    for index, name in enumerate(waiting):
        try:
            with suppress(errors.RemoteEntryNotFoundError):
                hf_hub_download(hub_id, name, revision=folder.name)
        except (errors.HfHubHTTPError, OSError):
            return waiting[index:]
    return []


def _warn_of_unknown(hub_id: str, folder: Path, unknown: Sequence[str]) -> None:
    """Most of these files are in no repository, so it names only those that most have."""
    lacking = [name for name in unknown if name in _USUAL_SETTINGS]
    if "tokenizer.json" in unknown and not find_files(folder, VOCABULARIES):
        lacking.insert(0, "the tokenizer")
    if lacking:
        message = (
            f"The Hub cannot be reached, and the cache lacks {', '.join(lacking)} of {hub_id}. "
            "An export will lack that too. Run this again where the Hub can be reached."
        )
        warnings.warn(message, JaxoffWarning, stacklevel=1)


def _download_snapshot(
    hub_id: str, revision: str | None, patterns: Sequence[str], may_lack: bool
) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class PatientBar(tqdm):
        """Appears only if there really is something to download."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2, "leave": False})

    fetch = partial(snapshot_download, hub_id, allow_patterns=list(patterns), tqdm_class=PatientBar)
    try:
        try:
            return Path(fetch(revision=revision))
        except errors.LocalEntryNotFoundError as error:
            # A mirror may name a commit that it cannot list, while it serves the files of another.
            is_unlisted = (
                isinstance(cause := error.__cause__, errors.HfHubHTTPError)
                and cause.response.status_code == 404
            )
            if not is_unlisted or not (commit := _served_commit(hub_id, revision)):
                raise
            return Path(fetch(revision=commit))
    except errors.GatedRepoError as error:
        raise JaxoffError(
            f"{hub_id} is gated. Accept its terms on the Hub, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise JaxoffError(f"{hub_id} has no revision {revision!r} on the Hub.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise JaxoffError(
            f"{hub_id!r} is neither a folder nor a model on the Hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from error
    except (errors.HfHubHTTPError, OSError) as error:
        if may_lack and (cached := getattr(error, "snapshot_path", None)):
            message = (
                "The Hub cannot be reached, and the cache lacks some of the small files of "
                f"{hub_id}."
            )
            warnings.warn(
                f"{message} An export will lack them too, perhaps the licence.",
                JaxoffWarning,
                stacklevel=1,
            )
            return Path(cached)
        raise JaxoffError(
            f"{hub_id!r} is not a folder, and could not be fetched from the Hub. Check the "
            f"spelling, your access and the connection. ({str(error).strip().splitlines()[0]})"
        ) from error


def _served_commit(hub_id: str, revision: str | None) -> str | None:
    from huggingface_hub import errors, hf_hub_download, list_repo_files

    for name in (CONFIG, ADAPTER_CONFIG):
        with suppress(errors.EntryNotFoundError):
            commit = Path(hf_hub_download(hub_id, name, revision=revision)).parent.name
            # This must raise here: with no listing, the client would take the folder of this one
            # file as whole.
            list_repo_files(hub_id, revision=commit)
            return commit
    return None
