"""Bundles on a static web server or a disk."""

from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import requests

from gemmsmith.service.client import downloads, urls
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput

# Where a folder may have an archive: as the cache names it, and as a copy of a server's paths does.
_LAYOUTS = "{}.tar.gz", "v1/blobs/{}", "{}"


class Mirror:
    """Its URL names an archive, or a folder of them."""

    def __init__(self, url: str) -> None:
        urls.check_unambiguous("--from", url)
        try:
            self._url = urlsplit(url)
            if self._url.scheme != "file":
                requests.Request("GET", url).prepare()
        except ValueError:  # whose message may quote a password
            raise InvalidInput("--from", "has a malformed host or port") from None
        if self._url.scheme == "file" and self._url.netloc not in ("", "localhost"):
            raise InvalidInput("--from", "should have three slashes and a whole path, as in file:///srv/bundles")

    def __str__(self) -> str:
        return urls.without_secrets(self._url.geturl())

    def pull(self, digest: str) -> bytes:
        path, failures = self._url.path.rstrip("/"), []
        is_archive = path.endswith((".tar.gz", ".tgz", digest))
        read = self._read if self._url.scheme == "file" else self._download
        for candidate in [path] if is_archive else [f"{path}/{layout.format(digest)}" for layout in _LAYOUTS]:
            if isinstance(found := read(candidate), bytes):
                return downloads.checked(found, digest, str(self))
            failures.append(found)
        remedy = "" if is_archive else f"; `gemmsmith fetch --out {digest}.tar.gz` writes the file to put there"
        raise GemmsmithError(f"{self} does not give the lock's bundle ({failures[0]}){remedy}")

    def _read(self, path: str) -> bytes | str:
        """The file, or why there is none."""
        try:
            return Path(url2pathname(path)).read_bytes()
        except (OSError, ValueError) as error:
            return str(getattr(error, "strerror", error))

    def _download(self, path: str) -> bytes | str:
        with downloads.reaching(str(self)), requests.Session() as session:
            downloads.configure(session)
            with session.get(self._url._replace(path=path).geturl(), stream=True) as response:
                return downloads.body(response) if response.ok else f"{response.status_code} {response.reason}"
