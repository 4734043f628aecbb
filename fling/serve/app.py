"""The HTTP routes. Checks, syncs and locks are left to threads, so the event loop never waits for a close."""

import asyncio
import base64
import errno
import hashlib
import logging
import re
from collections.abc import AsyncIterator
from importlib import resources
from typing import Any

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from fling.serve.guard import check_access
from fling.serve.history import Round
from fling.serve.protocol import CAUSE_HEADER, PREFIX, REPEAT_HEADER, STEP_HEADER, Refusal
from fling.serve.rounds import Rounds
from fling.serve.upload import receive_upload
from fling.utils.errors import ConfigError

log = logging.getLogger('fling.serve')

MAX_UPLOADS = 256
"""How many uploads may be on their way in at once."""
_CHUNK_BYTES = 2**18
_ROUND_FIELDS = ('modelVersion', 'startDate', 'endDate', 'minUpdates')
_HEADERS = {'Cache-Control': 'no-store', 'X-Content-Type-Options': 'nosniff'}
_JSON = 'application/json'
_ROUTES = {f'{PREFIX}/{name}': name for name in ('available', 'currentRound', 'round', 'model', 'shared', 'status')}
_MAX_KINDS = 20
_DETAILS = re.compile(r"""'.*'|".*"|[0-9]+""")


class App:
    """The ASGI application."""

    def __init__(self, rounds: Rounds) -> None:
        self._rounds = rounds
        self._uploads = 0
        self._refused = 0
        self._refusals: dict[tuple[int, str], dict[str, Any]] = {}
        """The latest kinds of refused uploads, each with its count, and its last cause and round."""
        # Room for the same values as doubles, and for a wrong length to be called by its name.
        needed = len(rounds.published.model.encoded)
        self._max_bytes = rounds.settings.max_upload_bytes or 2 * needed + 2**20
        if self._max_bytes < needed + 2**10:
            raise ConfigError(f'max_upload_bytes: an update of this model needs at least {needed + 2**10}')
        self._page = _status_page()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            response = await self._answer(request)
        except Refusal as refusal:
            response = self._refuse(request, refusal)
        response.headers.update(_HEADERS)
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        path, settings = request.scope['path'].rstrip('/'), self._rounds.settings
        route = _ROUTES.get(path) if path else 'page'
        allowed = ('GET', 'HEAD', 'POST') if route == 'model' else ('GET', 'HEAD')
        if route is None:
            return PlainTextResponse('Not Found', 404)
        if request.method not in allowed:
            return PlainTextResponse('Method Not Allowed', 405, {'Allow': ', '.join(allowed)})
        if route == 'available':
            return PlainTextResponse('yes')
        check_access(request.headers, settings.token, settings.allow_anonymous)
        if request.method == 'POST':
            return await self._upload(request)
        current, archive, model, _ = self._rounds.published
        match route:
            case 'model':
                return _download(archive, current, 'zip')
            case 'shared':
                return _download(await asyncio.to_thread(lambda: model.encoded), current, 'update')
            case 'currentRound' | 'round':
                return Response(to_json({field: current.public[field] for field in _ROUND_FIELDS}), media_type=_JSON)
            case 'status':
                refusals = {'refused': self._refused, 'refusals': list(reversed(self._refusals.values()))}
                return Response(to_json(self._rounds.status() | refusals), media_type=_JSON)
        return self._page

    async def _upload(self, request: Request) -> Response:
        if self._uploads >= MAX_UPLOADS:
            raise Refusal(503, f'{MAX_UPLOADS} uploads are in progress; try again shortly')
        self._uploads += 1
        try:
            with self._rounds.store.incoming() as upload:
                claim = await receive_upload(request, upload, self._max_bytes, self._rounds.settings.max_samples)
                is_new = await asyncio.to_thread(self._rounds.accept, upload, claim)
        except OSError as error:
            status = 507 if error.errno in (errno.ENOSPC, errno.EDQUOT) else 503
            raise Refusal(status, f'the update cannot be stored: {error.strerror}') from None
        finally:
            self._uploads -= 1
        return Response('true', 200, {} if is_new else {REPEAT_HEADER: 'true'}, _JSON)

    def _refuse(self, request: Request, refusal: Refusal) -> Response:
        status, cause = refusal.status, re.sub(r'[^ -~]', '?', str(refusal))[:500].strip()
        headers = {CAUSE_HEADER: cause}
        # The status page asks each second. A challenge would hold its request behind a password dialog.
        if status == 401 and 'x-requested-with' not in request.headers:
            headers['WWW-Authenticate'] = 'Basic realm="fling: the password is the token"'
        if request.method != 'POST':
            return PlainTextResponse(f'{cause}\n', status, headers)
        log.warning('Refused an upload (%d): %s', status, cause)
        # Causes that differ only in a name or a number are of one kind, so one client cannot crowd out the others.
        kind, number = (status, _DETAILS.sub('', cause)), self._rounds.published.round.number
        count = self._refusals.pop(kind, {'count': 0})['count'] + 1
        self._refusals[kind] = {'status': status, 'cause': cause, 'count': count, 'round': number}
        self._refusals = dict(list(self._refusals.items())[-_MAX_KINDS:])
        self._refused += 1
        return Response('false', status, headers, _JSON)


def _download(data: bytes, current: Round, suffix: str) -> Response:
    """Sent in chunks: in one piece, a whole model would be copied into each slow client's send buffer."""

    async def chunks() -> AsyncIterator[bytes]:
        for start in range(0, len(data), _CHUNK_BYTES):
            yield data[start : start + _CHUNK_BYTES]

    attachment = f'attachment; filename="{current.model_version}.{suffix}"'
    headers = {'Content-Length': str(len(data)), 'Content-Disposition': attachment, STEP_HEADER: str(current.step)}
    return StreamingResponse(chunks(), 200, headers, 'application/octet-stream')


def _status_page() -> Response:
    html = resources.files(__package__).joinpath('status.html').read_text(encoding='utf-8')
    script, style = (_inline_hash(html, tag) for tag in ('script', 'style'))
    policy = f"default-src 'none'; connect-src 'self'; img-src data:; script-src {script}; style-src {style}"
    return HTMLResponse(html, headers={'Content-Security-Policy': policy})


def _inline_hash(html: str, tag: str) -> str:
    content = html.partition(f'<{tag}>')[2].partition(f'</{tag}>')[0]
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"
