"""A read-only zoo on any static web server. Uses only the standard library, so that it works on the base install."""

import os
import re
import time
import urllib.request
from contextlib import suppress
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urljoin, urlsplit

from outlen.errors import OutlenError, UsageError
from outlen.zoo.stores.store import Store, Unreachable

TIMEOUT_S = 10.0
DEADLINE_S = 300.0
"""For a whole file, against a server that never stalls for long but never finishes either."""
MAX_REDIRECTS = 5

_HUGGING_FACE = "huggingface.co"
_HUGGING_FACE_NAMES = (_HUGGING_FACE, f"www.{_HUGGING_FACE}", "hf.co")
# What a browser's address bar shows for a repository, or a branch or folder of it. The files are under /resolve.
_HUGGING_FACE_PAGE = re.compile(
    r"(?P<repository>(?:/datasets|/spaces)?/[^/]+/[^/]+)(?:/(?:tree|blob|raw|resolve)(?P<folder>/.+))?"
)
_HUGGING_FACE_STORAGE = (".huggingface.co", ".hf.co")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def http_error_302(self, *args: Any, **named: Any) -> None:
        return None

    http_error_301 = http_error_303 = http_error_307 = http_error_308 = http_error_302


class Web(Store):
    """A zoo at an http:// or https:// address."""

    def __init__(self, location: str) -> None:
        try:
            parts = urlsplit(location)
            valid = bool(parts.hostname) and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise UsageError("The zoo's address has no valid host or port. Use one like https://example.com/zoo.")
        if parts.username is not None or parts.query or parts.fragment:
            raise UsageError(
                "A zoo's address cannot hold a password, '?' or '#'. For a private zoo, set $OUTLEN_ZOO_TOKEN."
            )
        path = quote(parts.path, safe="/%~@:+,=").removesuffix("/index.json").rstrip("/")
        self.location = f"{parts.scheme}://{parts.netloc}{path}"
        if parts.hostname in _HUGGING_FACE_NAMES and (page := _HUGGING_FACE_PAGE.fullmatch(path)):
            self.location = f"https://{_HUGGING_FACE}{page['repository']}/resolve{page['folder'] or '/main'}"
        self.label = f"the zoo at {self.location}"
        self._opener = urllib.request.build_opener(_NoRedirects)

    def read(self, path: str, limit: int) -> bytes:
        url = self.where(path)
        for _ in range(MAX_REDIRECTS + 1):
            try:
                request = urllib.request.Request(url, headers=self._headers(url))
                with self._opener.open(request, timeout=TIMEOUT_S) as response:
                    return _body(response, limit)
            except HTTPError as error:
                error.close()
                if error.code not in (301, 302, 303, 307, 308) or not error.headers["Location"]:
                    raise self._refusal(error.code, self.where(path)) from None
                url = self._redirect(url, error.headers["Location"])
            except (OSError, HTTPException, UnicodeError) as error:
                reason = getattr(error, "reason", error)
                raise Unreachable(
                    f"Cannot reach {self.where(path)} ({reason}). Check the address and the network."
                ) from error
        raise OutlenError(f"{self.where(path)} redirects more than {MAX_REDIRECTS} times. Check the web server.")

    def _headers(self, url: str) -> dict[str, str]:
        headers = {"User-Agent": "outlen", "Cache-Control": "no-cache"}
        token = os.environ.get("OUTLEN_ZOO_TOKEN", "").strip()
        if not (token.isascii() and token.isprintable()):
            raise UsageError("$OUTLEN_ZOO_TOKEN has characters that a token cannot hold. Copy it again.")
        if token and _origin(url) == _origin(self.location) == _token_origin():
            headers["Authorization"] = f"Bearer {token}"
        return headers

    def _refusal(self, status: int, url: str) -> Exception:
        if status in (404, 410):
            return FileNotFoundError(url)
        if status >= 500 or status in (408, 429):
            return Unreachable(f"Cannot reach {url} (HTTP {status}). Try again later.")
        if status not in (401, 403):
            fix = "Check the address."
        elif "Authorization" in self._headers(url):
            fix = "Check $OUTLEN_ZOO_TOKEN."
        else:
            fix = f"If the zoo is private, set $OUTLEN_ZOO_TOKEN, and also OUTLEN_ZOO_TOKEN_FOR={_origin(url)}"
        return OutlenError(f"{url} was refused (HTTP {status}). {fix}")

    def _redirect(self, url: str, target: str) -> str:
        """Where a redirect leads, if that is a host that the user gave."""
        try:
            target = urljoin(url, quote(target, safe="%/:?#[]@!$&'()*+,;=~", encoding="latin-1"))
            new = urlsplit(target)
        except ValueError:
            raise OutlenError(f"{url} redirects to an address that is not valid. Check the web server.") from None
        given, host = urlsplit(self.location).hostname, new.hostname or ""
        if new.scheme not in ("https", urlsplit(url).scheme):
            raise OutlenError(f"{url} redirects to a {new.scheme}: address, which is unsafe. Check the web server.")
        allowed = (given, *os.environ.get("OUTLEN_ZOO_REDIRECT_HOSTS", "").lower().replace(",", " ").split())
        if host in allowed or (given == _HUGGING_FACE and host.endswith(_HUGGING_FACE_STORAGE)):
            return target
        raise OutlenError(
            f"{url} redirects to another host, {host}, and outlen contacts only addresses that you give it. "
            f"Use the zoo's new address, or set OUTLEN_ZOO_REDIRECT_HOSTS={host}"
        )


def _body(response: HTTPResponse, limit: int) -> bytes:
    deadline, data = time.monotonic() + DEADLINE_S, bytearray()
    while len(data) <= limit:
        if not (chunk := response.read1(min(1 << 20, limit + 1 - len(data)))):
            if response.length:
                raise ConnectionError(f"the download stopped {response.length:,} bytes early")
            break
        if time.monotonic() > deadline:
            raise TimeoutError(f"the download took over {DEADLINE_S:g} s")
        data += chunk
    return bytes(data)


def _origin(address: str) -> str:
    """An address up to its path."""
    parts = urlsplit(address.lower())
    return f"{parts.scheme}://{_HUGGING_FACE if parts.netloc in _HUGGING_FACE_NAMES else parts.netloc}"


def _token_origin() -> str | None:
    """The one server that may be sent $OUTLEN_ZOO_TOKEN, so that trying someone else's zoo does not give it away."""
    if address := os.environ.get("OUTLEN_ZOO_TOKEN_FOR", "").strip():
        address = address if "://" in address else f"https://{address}"
    with suppress(ValueError):
        return _origin(address or os.environ.get("OUTLEN_ZOO", ""))
    return None
