"""Download a URL into a content-addressed cache that holds only complete files."""

import hashlib
import logging
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from email.message import Message
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple
from urllib.parse import unquote, urlsplit

import requests
import urllib3
from huggingface_hub import constants
from requests.adapters import HTTPAdapter
from tqdm import tqdm

from hf_codenet.errors import UserError
from hf_codenet.files import TEMPORARY_PREFIX, compute_sha256, read_json, write_json

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 20.0  # to connect, and between two reads
RETRY = urllib3.Retry(
    total=5, connect=1, read=1, backoff_factor=0.5, status_forcelist=[429, *range(500, 600)]
)
MAX_STALLED_ATTEMPTS = 3
_GZIP_MAGIC = b"\x1f\x8b"
# These formats end with a checksum or a footer, so reading one detects truncation.
_SELF_VERIFYING_MAGIC = (_GZIP_MAGIC, b"BZh", b"\xfd7zXZ", b"PK\x03\x04", b"PAR1")


class DownloadError(UserError):
    """The server is unreachable or did not send the file."""


class _Transfer(NamedTuple):
    file_name: str
    validators: dict[str, str]  # the request headers that revalidate this version
    is_length_verified: bool


def redact_url(url: str) -> str:
    """Remove the credentials and the query, which can contain a signature."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def find_cached_file(sha256: str) -> Path | None:
    return next((_get_cache_directory() / "files" / sha256).glob("*"), None)


@contextmanager
def download_file(url: str) -> Iterator[Path]:
    """Yield a local copy of `url`. It is cached only if it is complete and the caller reads it without error.

    A cached copy is revalidated, and is used as it is if the server is unreachable or refuses.
    """
    url_hash = hashlib.sha256(url.encode()).hexdigest()
    index_path = _get_cache_directory() / "urls" / f"{url_hash}.json"
    entry = read_json(index_path) if index_path.is_file() else {}
    cached_path = find_cached_file(entry["sha256"]) if entry else None

    _get_cache_directory().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=_get_cache_directory()) as directory:
        path = Path(directory, "download")
        try:
            with path.open("wb") as file:
                transfer = _fetch(url, file, entry.get("validators", {}) if cached_path else {})
        except (requests.RequestException, urllib3.exceptions.HTTPError, zlib.error, DownloadError) as error:
            reason = str(error).replace(f"?{urlsplit(url).query}", "")
            if cached_path is None:
                raise DownloadError(f"cannot download {redact_url(url)}: {reason}") from error
            logger.warning(
                "Using the cached copy of %s, since revalidation failed: %s", redact_url(url), reason
            )
            transfer = None
        if transfer is None:
            assert cached_path
            yield cached_path
            return

        with path.open("rb") as file:
            magic = file.read(8)
        # Some servers declare a .gz file's own compression as its Content-Encoding, which is now removed.
        file_name = (
            transfer.file_name if magic.startswith(_GZIP_MAGIC) else transfer.file_name.removesuffix(".gz")
        )
        path = path.rename(path.with_name(file_name))
        is_verifiable = transfer.is_length_verified or magic.startswith(_SELF_VERIFYING_MAGIC)
        if not is_verifiable:
            logger.warning(
                "%s was sent without a length: it can be incomplete, and is not cached.", path.name
            )
        yield path
        if is_verifiable:
            sha256 = compute_sha256(path)
            file_directory = _get_cache_directory() / "files" / sha256
            file_directory.mkdir(parents=True, exist_ok=True)
            if find_cached_file(sha256) is None:
                path.replace(file_directory / path.name)
            write_json(index_path, {"sha256": sha256, "validators": transfer.validators})


def _get_cache_directory() -> Path:
    return Path(constants.HF_ASSETS_CACHE, "hf_codenet")


def _fetch(url: str, file: IO[bytes], validators: dict[str, str]) -> _Transfer | None:
    """Write the body to `file`, resuming after a dropped connection. Return `None` for HTTP 304."""
    max_offset = stalled_attempts = 0
    headers = validators
    progress = tqdm(desc="Downloading", unit="B", unit_scale=True, delay=1, disable=None)
    with requests.Session() as session, progress:
        session.headers["Accept-Encoding"] = "identity"  # a range counts the bytes as sent
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=RETRY))
        while True:
            with session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
                if response.status_code == 304:
                    return None
                _validate_response(response)
                if response.status_code != 206:
                    file.seek(0)
                    file.truncate()
                    progress.reset(response.raw.length_remaining)
                    first_response = response
                try:
                    is_length_verified = _copy_body(response, file, progress)
                    return _Transfer(
                        _get_file_name(response), _get_validators(first_response), is_length_verified
                    )
                except urllib3.exceptions.HTTPError as error:
                    stalled_attempts = 0 if file.tell() > max_offset else stalled_attempts + 1
                    max_offset = max(max_offset, file.tell())
                    if stalled_attempts == MAX_STALLED_ATTEMPTS:
                        raise DownloadError(f"the download was truncated ({error})") from error
                    logger.info("The connection dropped; resuming.")
                    headers = _build_range_headers(first_response, file.tell())


def _validate_response(response: requests.Response) -> None:
    if not response.ok:
        raise DownloadError(f"HTTP {response.status_code} {response.reason}")
    if "html" in response.headers.get("Content-Type", ""):
        raise DownloadError("the server sent an HTML page")


def _copy_body(response: requests.Response, file: IO[bytes], progress: tqdm) -> bool:
    """Return whether the transfer itself shows that the body is complete."""
    has_length = response.raw.length_remaining is not None or bool(response.raw.chunked)
    is_encoded = _is_content_encoded(response)
    decompressor = zlib.decompressobj(wbits=47) if is_encoded else None  # 47 accepts gzip and zlib
    while chunk := response.raw.read1(1 << 20, decode_content=False):
        progress.update(len(chunk))
        file.write(decompressor.decompress(chunk) if decompressor else chunk)
    if decompressor and not decompressor.eof:
        raise urllib3.exceptions.ProtocolError("the compressed body is incomplete")
    return has_length or is_encoded


def _is_content_encoded(response: requests.Response) -> bool:
    return response.headers.get("Content-Encoding", "identity") != "identity"


def _build_range_headers(first_response: requests.Response, offset: int) -> dict[str, str]:
    if not offset or _is_content_encoded(first_response):
        return {}
    etag = first_response.headers.get("ETag", "W/")
    # If-Range never matches a weak ETag.
    validator = first_response.headers.get("Last-Modified") if etag.startswith("W/") else etag
    return {"Range": f"bytes={offset}-"} | ({"If-Range": validator} if validator else {})


def _get_validators(response: requests.Response) -> dict[str, str]:
    names = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}
    return {names[name]: response.headers[name] for name in names if name in response.headers}


def _get_file_name(response: requests.Response) -> str:
    """Return the first name with a suffix among the URL, Content-Disposition and the redirect target."""
    message = Message()
    message["Content-Disposition"] = response.headers.get("Content-Disposition", "")
    requested_url = (response.history or [response])[0].url
    paths = (unquote(urlsplit(requested_url).path), message.get_filename(""), urlsplit(response.url).path)
    names = [PurePosixPath(path.replace("\\", "/")).name for path in paths]
    return next((name for name in names if PurePosixPath(name).suffix), "download")
