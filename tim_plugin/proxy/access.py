"""Who may use which session."""

import hashlib
import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from tim_plugin.proxy.errors import ApiError


def session_key(key: str, name: str) -> str:
    """Returns a key that opens one session and no other."""
    return hmac.new(key.encode(), name.encode(), hashlib.sha256).hexdigest()


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def admit(headers: Mapping[str, str], key: str | None, name: str | None) -> None:
    if key is None:
        # Any web page can make a browser on this machine call loopback.
        try:
            local = is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname or "")
        except ValueError:
            local = False
        if "origin" in headers or not local:
            raise ApiError(403, "With no key, the proxy answers only local programs. Set TIM_PROXY_KEY.", "not_local")
        return
    scheme, _, given = headers.get("authorization", "").partition(" ")
    offered = ([given] if scheme.lower() == "bearer" else []) + [headers.get("x-api-key", "")]
    valid = [key] if name is None else [key, session_key(key, name)]
    if not any(hmac.compare_digest(candidate.encode(), one.encode()) for candidate in offered for one in valid):
        raise ApiError(401, "The API key is missing, or does not open this session.", "invalid_api_key")
