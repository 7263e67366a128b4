"""What downloads from a registry and from a mirror share: retries, time limits, and the check against a hash."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import requests
import urllib3
from requests.adapters import HTTPAdapter

from gemmsmith.tuner.bundle.archive import MAX_BYTES
from gemmsmith.tuner.bundle.index import sha256
from gemmsmith.tuner.errors import GemmsmithError

_TIMEOUTS_S = 5, 120  # to connect, and between bytes
_RETRIES = urllib3.Retry(
    total=3, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504), raise_on_status=False, retry_after_max=60
)


def configure(session: requests.Session) -> None:
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=_RETRIES))
    session.request = partial(session.request, timeout=_TIMEOUTS_S)  # type: ignore[method-assign]
    session.headers["Accept-Encoding"] = "identity"


@contextmanager
def reaching(place: str) -> Iterator[None]:
    """Gives only the first cause of a failure. The libraries' own messages quote the URL, which may hold a secret."""
    try:
        yield
    except (OSError, urllib3.exceptions.HTTPError) as error:
        cause: BaseException = error
        while earlier := cause.__cause__ or cause.__context__:
            cause = earlier
        raise GemmsmithError(f"cannot reach {place}: {cause}") from None


def body(response: requests.Response) -> bytes:
    """As it was sent, since some servers give a .tar.gz the header `Content-Encoding: gzip`."""
    data = bytearray()
    for chunk in response.raw.stream(1 << 20, decode_content=False):
        data += chunk
        if len(data) > MAX_BYTES:
            raise GemmsmithError(f"the download is larger than the limit of {MAX_BYTES >> 30} GiB for a bundle")
    return bytes(data)


def checked(archive: bytes, digest: str, place: str) -> bytes:
    if sha256(archive) != digest:
        raise GemmsmithError(f"what {place} gave does not have the lock's hash, {digest}")
    return archive
