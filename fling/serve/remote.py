"""The HTTP client of a round server."""

import hashlib
import json
import random
import re
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import httpx
import pydantic

from fling.serve.archive import MAX_BYTES, MAX_JSON_BYTES, read_zip
from fling.serve.bundle import Manifest, read_bundle
from fling.serve.protocol import CAUSE_HEADER, PREFIX, REPEAT_HEADER, STEP_HEADER, TOKEN_PATTERN, TOKEN_VARIABLE
from fling.utils.console import notice
from fling.utils.errors import ConfigError, DataError, FlingError
from fling.utils.weights import Weights

FIRST_WAIT, LONGEST_WAIT = 0.25, 30.0
"""Seconds between attempts. Each wait doubles, and is shortened at random so that clients do not return together."""
FIRST_POLL, LONGEST_POLL = 0.02, 10.0
_PASSING = {408, 429, 500, 502, 503, 504, 507}
_LASTING = {
    'CERTIFICATE_VERIFY_FAILED': 'if it is your own, give it with --ca-cert',
    'WRONG_VERSION_NUMBER': 'the server does not use TLS',
}


class Terms(pydantic.BaseModel):
    """What the server asks of an update."""

    model_config = pydantic.ConfigDict(protected_namespaces=())

    kind: str
    shared: list[str]
    strategy: str
    max_samples: pydantic.PositiveInt = pydantic.Field(alias='maxSamples')
    model_version: str = pydantic.Field(alias='modelVersion')
    closing: bool


@dataclass(frozen=True)
class Download:
    model_version: str
    step: int
    digest: str
    manifest: Manifest
    weights: Weights


class Remote:
    """A connection to a round server that retries failed requests. Use it in a ``with`` block, as ``take_part`` shows.

    Args:
        url: The server's address, such as ``http://127.0.0.1:9997``.
        token: The server's token, if it has one.
        ca_cert: A PEM certificate to trust.
        patience: For how many seconds one request is retried.
    """

    def __init__(self, url: str, token: str | None = None, ca_cert: Path | None = None, patience: float = 600) -> None:
        self.url = re.sub(f'{PREFIX}(/.*)?$', '', (url if '://' in url else f'http://{url}').strip()).rstrip('/')
        if not patience >= 0:
            raise ConfigError(f'--patience: should be 0 or more seconds, not {patience}')
        self._patience = patience
        self._jitter = random.Random()
        if token and not re.fullmatch(TOKEN_PATTERN, token):
            raise ConfigError(f'{TOKEN_VARIABLE}: a token is 16 to 512 ASCII characters without spaces')
        try:
            base = httpx.URL(f'{self.url}{PREFIX}/')
        except httpx.InvalidURL as error:
            raise ConfigError(f'{url!r} is not a URL: {error}') from None
        if base.scheme not in ('http', 'https') or not base.host or not 0 <= (base.port or 0) < 2**16:
            raise ConfigError(f'{url!r} is not the address of a round server, such as http://127.0.0.1:9997')
        try:
            verify = ssl.create_default_context(cafile=ca_cert) if ca_cert else True
        except OSError as error:
            cause = 'not a PEM certificate' if isinstance(error, ssl.SSLError) else error.strerror
            raise ConfigError(f'--ca-cert: cannot load {ca_cert}: {cause}') from None
        if ca_cert and base.scheme != 'https':
            raise ConfigError(f'--ca-cert: {self.url} is not encrypted; start the address with https://')
        headers = {'Accept-Encoding': 'identity'} | ({'Authorization': f'Bearer {token}'} if token else {})
        local = base.host in ('localhost', '127.0.0.1', '::1')  # No proxy could reach it.
        self._http = httpx.Client(base_url=base, headers=headers, verify=verify, timeout=60, trust_env=not local)

    def __enter__(self) -> 'Remote':
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def open_round(self, after: str | None = None) -> Terms:
        """Wait for a round that takes updates and is not the one called ``after``."""
        wait = FIRST_POLL
        while True:
            if self._read('currentRound', lambda body: json.loads(body)['modelVersion']) != after:
                terms = self._read('status', Terms.model_validate_json)
                if not terms.closing:
                    return terms
            time.sleep(wait)
            wait = min(1.25 * wait, LONGEST_POLL)

    def download(self) -> Download:
        response, archive = self._request('GET', 'model', MAX_BYTES)
        try:
            manifest, weights = read_bundle(read_zip(archive))
        except DataError as error:
            raise DataError(f'the model of {self.url}: {error}') from None
        version = re.search(r'filename="([\w.-]+)\.zip"', response.headers.get('content-disposition', ''))
        step = re.fullmatch(r'[0-9]{1,18}', response.headers.get(STEP_HEADER, ''))
        if not (version and step):
            raise FlingError(f'{self.url} sent a model without its round; a proxy may have dropped headers')
        return Download(version[1], int(step[0]), hashlib.sha256(archive).hexdigest(), manifest, weights)

    def upload(self, update: bytes, samples: int, version: str, update_id: str) -> Literal['taken', 'repeat', 'stale']:
        """Send an update. Thanks to ``update_id`` it counts at most once, however often it has to be sent."""
        parts = {'samples': str(samples), 'modelVersion': version, 'updateId': update_id}
        response, body = self._request('POST', 'model', MAX_JSON_BYTES, data=parts, files={'file': ('update', update)})
        if response.status_code == 409:
            return 'stale'
        if body != b'true':
            raise FlingError(f'{self.url} refused the update: {_cause(response)}')
        return 'repeat' if REPEAT_HEADER in response.headers else 'taken'

    def _read(self, route: str, parse: Callable[[bytes], Any]) -> Any:
        body = self._request('GET', route, MAX_JSON_BYTES)[1]
        try:
            return parse(body)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise FlingError(f"{self.url} is not fling's round server: its answer to {route} makes no sense") from None

    def _request(self, method: str, route: str, limit: int, **content: Any) -> tuple[httpx.Response, bytes]:
        deadline, wait = time.monotonic() + self._patience, FIRST_WAIT
        while True:
            try:
                with self._http.stream(method, route, **content) as response:
                    if response.status_code in (200, 409):
                        return response, self._body(response, limit)
                problem = _cause(response)
                if response.status_code not in _PASSING:
                    hint = f' (fling join reads it from {TOKEN_VARIABLE})' if response.status_code == 401 else ''
                    raise FlingError(f'{self.url} refused {method} {route}: {problem}{hint}')
            except httpx.TransportError as error:
                problem = str(error) or type(error).__name__
                for code, way_out in _LASTING.items():
                    if code in problem:
                        raise FlingError(f'{self.url}: {problem}; {way_out}') from None
            if time.monotonic() >= deadline:
                raise FlingError(f'gave up on {self.url} after {self._patience:g} s: {problem}')
            pause = min(wait * self._jitter.uniform(0.5, 1), max(0, deadline - time.monotonic()))
            notice(f'{self.url}: {problem}; trying again in {pause:.1f} s.')
            time.sleep(pause)
            wait = min(2 * wait, LONGEST_WAIT)

    def _body(self, response: httpx.Response, limit: int) -> bytes:
        body = bytearray()
        for chunk in response.iter_raw():
            body += chunk
            if len(body) > limit:
                raise FlingError(f'{self.url} sent more than {limit} bytes')
        return bytes(body)


def _cause(response: httpx.Response) -> str:
    return ascii(response.headers.get(CAUSE_HEADER, f'HTTP {response.status_code}'))[1:-1].replace("\\'", "'")[:500]
