"""Who may talk to the server."""

import base64
import contextlib
import functools
import hmac
import ipaddress
from collections.abc import Sequence

from fling.serve.protocol import Refusal


def check_access(sent: Sequence[tuple[bytes, bytes]], token: str | None, any_host: bool) -> None:
    """Refuse a request without the token, or one that another site's page makes through the operator's browser."""
    headers = dict(reversed(sent))  # Of two with one name, the first counts.
    host = headers.get(b'host', b'')
    if b'origin' in headers and headers[b'origin'].partition(b'://')[2] != host:
        raise Refusal(403, 'requests from the pages of other sites are refused')
    if token is not None:
        if not hmac.compare_digest(_presented(headers.get(b'authorization', b'')), token.encode()):
            raise Refusal(401, 'the token is missing or wrong; send "Authorization: Bearer TOKEN"')
    elif not any_host and not _is_address(host.decode('latin-1')):
        # A site can point its own name at 127.0.0.1, but it cannot make a browser call it localhost.
        raise Refusal(403, 'without a token, address the server as localhost or by its IP address')


def _presented(authorization: bytes) -> bytes:
    """A bearer token, or the password that a browser asked its user for."""
    scheme, _, credentials = authorization.partition(b' ')
    if scheme.lower() == b'basic':
        with contextlib.suppress(ValueError):
            return base64.b64decode(credentials).partition(b':')[2]
    return credentials.strip() if scheme.lower() == b'bearer' else b''


@functools.lru_cache(maxsize=16)
def _is_address(host: str) -> bool:
    name = host[1:].partition(']')[0] if host.startswith('[') else host.partition(':')[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.lower() in ('localhost', '')
    return True
