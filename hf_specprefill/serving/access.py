"""Who may call the server. A web page can make a browser send requests to any address, so that is no proof."""

from __future__ import annotations

import hmac
import ipaddress
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from .request import Refusal


@dataclass(frozen=True)
class Access:
    keys: Sequence[str] = ()
    hosts: Sequence[str] | None = ()
    """The names by which the server may be called, besides localhost and any address. None allows all."""
    any_origin: bool = False

    def check_origin(self, headers: Headers) -> None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not self._knows(host):  # a page can point a name of its own at this machine
            raise Refusal("the server does not know this host name: allow it with --allow-host", status=403)
        if origin is not None and not self.any_origin and origin.partition("://")[2] != host:
            raise Refusal("web pages of other origins may call the server only with --enable-cors", status=403)

    def _knows(self, host: str) -> bool:
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            if self.hosts is None or name in ("localhost", *map(str.lower, self.hosts)) or ipaddress.ip_address(name):
                return True
        return False

    def tenant(self, headers: Headers) -> int:
        """The index of the request's key, or 0 if the server has none."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = [headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else ""]
        for index, key in enumerate(self.keys):
            if any(hmac.compare_digest(key.encode(), one.encode("latin-1")) for one in given):
                return index
        if self.keys:
            raise Refusal("the API key is missing or wrong", status=401, code="invalid_api_key")
        return 0
