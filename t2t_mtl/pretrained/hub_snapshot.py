"""Files of a Hugging Face Hub repository, which are downloaded once and then read without a request."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal

from t2t_mtl.errors import get_first_line
from t2t_mtl.pretrained.library_logging import suppress_hub_logging

type RepositoryType = Literal["model", "dataset"]

REQUEST_TIMEOUT_SECONDS = 10


class HubError(Exception):
    """Files are not cached and cannot be downloaded. The message is sentences: the cause, then the remedy."""


def fetch_snapshot(
    repository_id: str, repository_type: RepositoryType, revision: str | None, file_patterns: list[str]
) -> Path:
    """Return the cache directory with the files that match `file_patterns`. Its name is the commit hash.

    If all of them are cached, no request is sent, so a branch stays at the commit that was downloaded.
    """
    from huggingface_hub import HfApi, get_cached_repo_tree, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError

    options: dict[str, Any] = {"repo_id": repository_id, "repo_type": repository_type, "revision": revision}
    with suppress_hub_logging(), _translate_hub_errors():
        try:
            # Without the cached list of files, `snapshot_download` would accept an incomplete snapshot.
            get_cached_repo_tree(**options)
            return Path(snapshot_download(**options, allow_patterns=file_patterns, local_files_only=True))
        except (CachedRepoTreeNotFoundError, LocalEntryNotFoundError):
            pass
        with _reject_rate_limit():
            # `snapshot_download` has no timeout, and retries for a minute if the Hub is unreachable.
            HfApi().repo_info(**options, timeout=REQUEST_TIMEOUT_SECONDS)
            return Path(snapshot_download(**options, allow_patterns=file_patterns))


@contextmanager
def _reject_rate_limit() -> Iterator[None]:
    """Raise `HubError` for HTTP 429. The Hub's client would wait silently for up to five quota periods."""
    from huggingface_hub import get_session

    def validate_response(response: Any) -> None:
        if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            raise HubError(
                "The Hub's rate limit is exceeded (HTTP 429). Wait five minutes, or raise the limit with "
                "`hf auth login`. Before starting many jobs, run `t2t-mtl tasks prepare` once."
            )

    response_hooks = get_session().event_hooks["response"]
    response_hooks.insert(0, validate_response)
    try:
        yield
    finally:
        response_hooks.remove(validate_response)


@contextmanager
def _translate_hub_errors() -> Iterator[None]:
    try:
        yield
    except HubError:
        raise
    except Exception as error:  # Network, Hub and file system errors have no common base class.
        raise HubError(_describe_error(error)) from error


def _describe_error(error: Exception) -> str:
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import httpx

    prepare_hint = "run `t2t-mtl tasks prepare` on a machine that has network access and shares the cache"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"It is not cached, and HF_HUB_OFFLINE is set. Unset it, or {prepare_hint}."
    if isinstance(error, httpx.TransportError):
        return (
            f"It is not cached, and {constants.ENDPOINT} is unreachable ({get_first_line(error)}). Check the "
            f"network, or {prepare_hint}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return "The repository has no such revision. Correct the revision."
    if isinstance(error, errors.RepositoryNotFoundError):
        return "The repository does not exist or needs access rights. Correct its id, or run `hf auth login`."
    return f"The download failed ({get_first_line(error)})."
