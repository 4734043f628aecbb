"""Access control: the token, and the checks against requests from other sites' pages."""

import base64
import contextlib
import hmac
import ipaddress
from collections.abc import Mapping

from fling.serve.protocol import Refusal


def check_access(headers: Mapping[str, str], token: str | None, any_host: bool) -> None:
    """Refuse a request without the token, or one that another site's page makes through the operator's browser."""
    host = headers.get('host', '')
    if 'origin' in headers and headers['origin'].partition('://')[2] != host:
        raise Refusal(403, 'requests from the pages of other sites are refused')
    if token is not None:
        if not hmac.compare_digest(_presented(headers.get('authorization', '').encode('latin-1')), token.encode()):
            raise Refusal(401, 'the token is missing or wrong; send "Authorization: Bearer TOKEN"')
    elif not any_host and not _is_address(host):
        # A site can point its own name at 127.0.0.1, but it cannot make a browser call it localhost.
        raise Refusal(403, 'without a token, address the server as localhost or by its IP address')


def _presented(authorization: bytes) -> bytes:
    """A bearer token, or the password that a browser asked its user for."""
    scheme, _, credentials = authorization.partition(b' ')
    if scheme.lower() == b'basic':
        with contextlib.suppress(ValueError):
            return base64.b64decode(credentials).partition(b':')[2]
    return credentials.strip() if scheme.lower() == b'bearer' else b''


def _is_address(host: str) -> bool:
    name = host[1:].partition(']')[0] if host.startswith('[') else host.partition(':')[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.lower() in ('localhost', '')
    return True
