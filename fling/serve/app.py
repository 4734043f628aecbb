"""The HTTP routes. Checks, syncs and locks are left to threads, so the event loop never waits for a close."""

import asyncio
import base64
import errno
import hashlib
import logging
import re
from collections.abc import Awaitable, Callable
from importlib import resources

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from fling.serve.guard import check_access
from fling.serve.protocol import CAUSE_HEADER, PREFIX, REPEAT_HEADER, STEP_HEADER, Refusal
from fling.serve.rounds import Rounds
from fling.serve.store import Incoming
from fling.serve.upload import receive_upload
from fling.utils.errors import ConfigError

log = logging.getLogger('fling.serve')

MAX_UPLOADS = 256
"""How many uploads may be on their way in at once."""
_CHUNK_BYTES = 2**18
_ROUND_FIELDS = ('modelVersion', 'startDate', 'endDate', 'minUpdates')
_HEADERS = [(b'cache-control', b'no-store'), (b'x-content-type-options', b'nosniff')]

Endpoint = Callable[[Request], Awaitable[Response]]


class _Routes:
    def __init__(self, rounds: Rounds) -> None:
        self.rounds = rounds
        self.uploads = 0
        # Room for the same values as doubles, and for a wrong length to be called by its name.
        needed = len(rounds.published.model.encoded)
        self.max_bytes = rounds.settings.max_upload_bytes or 2 * needed + 2**20
        if self.max_bytes < needed + 2**10:
            raise ConfigError(f'max_upload_bytes: an update of this model needs at least {needed + 2**10}')
        self.html = resources.files(__package__).joinpath('status.html').read_text(encoding='utf-8')
        script, style = (_inline_hash(self.html, tag) for tag in ('script', 'style'))
        self.policy = f"default-src 'none'; connect-src 'self'; img-src data:; script-src {script}; style-src {style}"

    def guarded(self, endpoint: Endpoint) -> Endpoint:
        settings = self.rounds.settings

        async def answer(request: Request) -> Response:
            try:
                check_access(request.headers, settings.token, settings.allow_anonymous)
                response = await endpoint(request)
            except Refusal as refusal:
                response = _refuse(request, refusal)
            response.raw_headers += _HEADERS
            return response

        return answer

    async def page(self, request: Request) -> Response:
        return HTMLResponse(self.html, headers={'Content-Security-Policy': self.policy})

    async def status(self, request: Request) -> Response:
        return Response(to_json(self.rounds.status()), media_type='application/json')

    async def current_round(self, request: Request) -> Response:
        current = self.rounds.published.round.public
        return JSONResponse({field: current[field] for field in _ROUND_FIELDS})

    async def model(self, request: Request) -> Response:
        if request.method == 'POST':
            return await self._upload(request)
        current, archive, _ = self.rounds.published
        return _Download(archive, f'{current.model_version}.zip', current.step)

    async def shared(self, request: Request) -> Response:
        current, _, model = self.rounds.published
        return _Download(
            await asyncio.to_thread(lambda: model.encoded), f'{current.model_version}.update', current.step
        )

    async def _upload(self, request: Request) -> Response:
        if self.uploads >= MAX_UPLOADS:
            raise Refusal(503, f'{MAX_UPLOADS} uploads are in progress; try again shortly')
        self.uploads += 1
        upload = Incoming(self.rounds.store.updates_path)
        try:
            claim = await receive_upload(request, upload, self.max_bytes, self.rounds.settings.max_samples)
            is_new = await asyncio.to_thread(self.rounds.accept, upload, claim)
        except OSError as error:
            status = 507 if error.errno in (errno.ENOSPC, errno.EDQUOT) else 503
            raise Refusal(status, f'the update cannot be stored: {error.strerror}') from None
        finally:
            self.uploads -= 1
            upload.discard()
        return JSONResponse(True, headers={} if is_new else {REPEAT_HEADER: 'true'})


async def _available(request: Request) -> Response:
    return PlainTextResponse('yes')


def _refuse(request: Request, refusal: Refusal) -> Response:
    cause = re.sub(r'[^ -~]', '?', str(refusal))[:500].strip()
    headers = {CAUSE_HEADER: cause}
    if refusal.status == 401:
        headers['WWW-Authenticate'] = 'Basic realm="fling: the password is the token"'
    if request.method != 'POST':
        return PlainTextResponse(cause + '\n', refusal.status, headers)
    log.warning('Refused an upload (%d): %s', refusal.status, cause)
    return JSONResponse(False, refusal.status, headers)


class _Download(Response):
    """Sent in chunks: in one piece, the whole file would be copied into each slow client's send buffer."""

    media_type = 'application/octet-stream'

    def __init__(self, data: bytes, filename: str, step: int) -> None:
        headers = {'Content-Disposition': f'attachment; filename="{filename}"', STEP_HEADER: str(step)}
        super().__init__(data, headers=headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({'type': 'http.response.start', 'status': self.status_code, 'headers': self.raw_headers})
        for start in range(0, len(self.body), _CHUNK_BYTES):
            end = start + _CHUNK_BYTES
            await send({'type': 'http.response.body', 'body': self.body[start:end], 'more_body': end < len(self.body)})


def _inline_hash(html: str, tag: str) -> str:
    content = html.partition(f'<{tag}>')[2].partition(f'</{tag}>')[0]
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"


def build_app(rounds: Rounds) -> Router:
    routes = _Routes(rounds)
    return Router(
        routes=[
            Route(f'{PREFIX}/available', _available),
            Route(f'{PREFIX}/currentRound', routes.guarded(routes.current_round)),
            Route(f'{PREFIX}/round', routes.guarded(routes.current_round)),
            Route(f'{PREFIX}/model', routes.guarded(routes.model), methods=['GET', 'POST']),
            Route(f'{PREFIX}/shared', routes.guarded(routes.shared)),
            Route(f'{PREFIX}/status', routes.guarded(routes.status)),
            Route('/', routes.guarded(routes.page)),
        ]
    )
