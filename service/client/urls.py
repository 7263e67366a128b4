"""The addresses of servers and mirrors, which may hold secrets that no message should show."""

import re
from urllib.parse import urlsplit

from gemmsmith.tuner.errors import InvalidInput


def check_unambiguous(option: str, url: str) -> None:
    """If a password has a /, ? or #, part of it would be taken for the host or the path."""
    if re.search(r"://[^/?#]*:[^/?#]*[/?#].*@", url, re.DOTALL):
        remedy = "write a password's /, ? and # as %2F, %3F and %23, and each @ but the one before the host as %40"
        raise InvalidInput(option, f"could be read in two ways; {remedy}")


def without_secrets(url: str) -> str:
    """Without a password, or a query that may be a signature."""
    parts = urlsplit(url.strip())
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
