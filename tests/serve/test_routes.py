import random
import re
import select
import socket
import ssl

import httpx
import pytest
from serve.fuzz import mutate, peak_bytes
from serve.kit import (
    DIALECTS,
    MULTIPART,
    PREFIX,
    Api,
    Clock,
    app_body,
    array_bytes,
    dl4j_entries,
    serving,
    set_up,
    wait_for,
    zip_bytes,
)

from fling.serve import app, upload
from fling.utils.errors import ConfigError, FlingError

TOKEN = 'correct-horse-battery'
GOOD = array_bytes([1, 2])


@pytest.fixture(scope='module')
def idle(tmp_path_factory):
    """A server that is sent nothing that counts."""
    with serving(tmp_path_factory.mktemp('idle'), clock=Clock(), time_window=86_400_000, min_updates=1000) as api:
        yield api
        assert api.status()['updates'] == 0
        assert not list(api.rounds.store.updates_path.iterdir())


def answer(response):
    return response.status_code, response.text


def test_the_get_routes(idle):
    available = idle.get('available')
    assert (available.text, available.headers['content-type'].split(';')[0]) == ('yes', 'text/plain')
    for route in ('currentRound', 'round'):
        assert idle.get(route).headers['content-type'] == 'application/json'
        assert idle.get(route).text == (
            '{"modelVersion":"round_20181007_070305","startDate":1538895785617,"endDate":1538982185617,"minUpdates":1000}'
        )
    model = idle.get('model')
    assert model.headers['content-type'] == 'application/octet-stream'
    assert model.headers['content-disposition'] == 'attachment; filename="round_20181007_070305.zip"'
    assert model.content == idle.rounds.store.model_path.read_bytes()
    assert idle.get('shared').content == array_bytes([13, 14])


def test_other_paths_and_methods(idle):
    head = idle.head('model')
    assert (head.content, int(head.headers['content-length'])) == (b'', len(idle.get('model').content))
    assert (idle.get('available/').text, idle.get('models').status_code) == ('yes', 404)
    refused = idle.post('status')
    assert (refused.status_code, refused.headers['allow']) == (405, 'GET, HEAD')


@pytest.mark.parametrize(
    ('parts', 'status', 'cause'),
    [
        ({'file': None}, 200, 'file is missing'),
        ({'file': b''}, 400, 'cut short'),
        ({'file': array_bytes([1, 2, 3])}, 400, 'wrong length: 3 values, but layer 2 has 2'),
        ({'file': array_bytes([1, float('nan')])}, 400, 'NaN or infinity'),
        ({'file': array_bytes([1, 1e300], kind='DOUBLE')}, 400, 'NaN or infinity'),
        ({'file': bytes(1_100_000)}, 413, 'max_upload_bytes'),
        ({'samples': None}, 400, 'samples is missing'),
        *[({'samples': text}, 400, 'whole number') for text in ('0', '-1', '1.5', '', 'nan', '٣', '1000001', 'a\r\nb')],
        ({'samples': '9' * 5000}, 400, 'longer than'),
        ({'modelVersion': 'round_20181006_070305'}, 409, 'stale'),
        ({'model_version': 'round_20181006_070305'}, 400, "did you mean 'modelVersion'"),
        ({'updateId': 'a'}, 400, 'needs modelVersion'),
        ({f'part{index}': 1 for index in range(1000)}, 400, 'too many parts'),
    ],
)
def test_a_refusal_is_false_with_a_cause(idle, parts, status, cause):
    response = idle.post('model', content=app_body(**{'file': GOOD, 'samples': 1} | parts), headers=MULTIPART)
    assert answer(response) == (status, 'false')
    assert cause in response.headers['fling-refusal']


@pytest.mark.parametrize(
    ('body', 'headers', 'status', 'cause'),
    [
        (GOOD, {}, 400, 'send multipart/form-data'),
        (app_body(GOOD, 12)[:-45], MULTIPART, 400, 'ends before'),
        (app_body(GOOD, 1, other=2).replace(b'other', b'samples'), MULTIPART, 400, 'sent twice'),
        (iter([app_body(bytes(1_100_000), 1)]), MULTIPART, 413, 'max_upload_bytes'),  # Chunked: no length is declared.
        (app_body(GOOD, 1), MULTIPART | {'Origin': 'https://elsewhere.example'}, 403, 'other sites'),
        (app_body(GOOD, 1), MULTIPART | {'Host': 'elsewhere.example'}, 403, 'as localhost'),
    ],
    ids=range(6),
)
def test_a_bad_request_is_refused(idle, body, headers, status, cause):
    response = idle.post('model', content=body, headers=headers)
    assert answer(response) == (status, 'false')
    assert cause in response.headers['fling-refusal']


def begin_upload(api):
    """A connection that has sent half an upload."""
    url, body = httpx.URL(api.url), app_body(bytes(400_000), 1)
    connection = socket.create_connection((url.host, url.port), timeout=30)
    head = f'POST {PREFIX}model HTTP/1.1\r\nHost: localhost\r\nContent-Type: {MULTIPART["Content-Type"]}\r\n'
    connection.sendall(f'{head}Content-Length: {len(body)}\r\n\r\n'.encode() + body[:300_000])
    return connection


def test_uploads_in_progress_are_limited_and_leave_nothing_behind(idle, monkeypatch):
    folder = idle.rounds.store.updates_path
    monkeypatch.setattr(app, 'MAX_UPLOADS', 1)
    with begin_upload(idle):
        wait_for(lambda: list(folder.iterdir()))
        assert answer(idle.upload([1, 2])) == (503, 'false')
    wait_for(lambda: idle.upload([1]).status_code == 400)
    monkeypatch.setattr(upload, 'IDLE_SECONDS', 0.05)
    with begin_upload(idle) as stalled:
        assert stalled.recv(12) == b'HTTP/1.1 408'
    assert not list(folder.iterdir())


def test_a_trickling_upload_loses_its_place(idle, monkeypatch):
    monkeypatch.setattr(upload, 'IDLE_SECONDS', 0.2)
    monkeypatch.setattr(upload, 'MIN_BYTES_A_SECOND', 10**7)
    with begin_upload(idle) as trickling:
        for _ in range(500):
            trickling.send(b'\0')
            if select.select([trickling], [], [], 0.01)[0]:
                break
        assert trickling.recv(12, socket.MSG_DONTWAIT) == b'HTTP/1.1 408'


@pytest.mark.parametrize('sent', [b'', b'GET / HT'])
def test_a_connection_without_a_request_is_ended(idle, monkeypatch, sent):
    monkeypatch.setattr(upload, 'IDLE_SECONDS', 0.1)
    with socket.create_connection(('127.0.0.1', httpx.URL(idle.url).port), timeout=30) as connection:
        connection.sendall(sent)
        assert connection.recv(1) == b''


@pytest.mark.parametrize('size', [2**16 - 100, 2**16, 300_000])
def test_large_uploads_and_downloads_arrive_whole(tmp_path, size):
    archive = zip_bytes(dl4j_entries([{'dense': {'nin': size - 1, 'nout': 1}}], [0] * size))
    with serving(tmp_path, archive, layer_index=0, min_updates=1) as api:
        assert api.get('shared').content == array_bytes([0] * size)
        api.upload(array_bytes(range(size)))
        api.closed(1)
        assert api.get('shared').content == array_bytes(range(size))
        assert api.get('model').content == (tmp_path / 'model/model.zip').read_bytes()


def test_fuzzed_uploads(tmp_path):
    rng, statuses = random.Random(3), []

    def send_all():
        for _ in range(400):
            file, headers = array_bytes([1, 2], rng.choice(DIALECTS)), MULTIPART
            body = app_body(mutate(file, rng), 3) if rng.random() < 0.2 else mutate(app_body(file, 3), rng)
            if rng.random() < 0.1:
                damaged = re.sub(rb'[\0-\x1f\x7f]', b'', mutate(MULTIPART['Content-Type'].encode(), rng))
                headers = {'Content-Type': damaged.strip()}
            response = api.post('model', content=body, headers=headers)
            statuses.append(answer(response))
            assert response.text == 'true' or response.headers['fling-refusal']

    with serving(tmp_path, min_updates=1000) as api:
        api.upload([1])
        assert peak_bytes(send_all) < 8_000_000
        # Some damage is harmless, such as that to a header which means nothing.
        assert set(statuses) == {(400, 'false'), (200, 'false'), (200, 'true')}
        assert api.status()['updates'] == statuses.count((200, 'true')) == len(list(tmp_path.glob('*/currentRound/*')))


def test_a_token_guards_everything_but_available(tmp_path):
    with serving(tmp_path, token=TOKEN) as api:
        assert api.get('available').text == 'yes'
        for wrong in ('', 'Bearer', f'Bearer {TOKEN}x', f'Other {TOKEN}', 'Basic !', b'Basic \xff', b'Bearer \xff'):
            api.headers = {'Authorization': wrong}
            for url in ('currentRound', 'round', 'model', 'shared', 'status', api.url):
                assert api.get(url).status_code == 401
            assert answer(api.upload([1, 2])) == (401, 'false')
        api.headers = {'Authorization': f'Bearer {TOKEN}', 'Host': 'pilot.example'}
        assert answer(api.upload([1, 2])) == (200, 'true')
        assert api.status()['updates'] == 1


def test_only_loopback_is_listened_on_unless_the_operator_decides(tmp_path, monkeypatch):
    asked = []

    def on_loopback(address, create=socket.create_server, **options):
        asked.append(address[0])
        return create(('127.0.0.1', 0))

    monkeypatch.setattr(socket, 'create_server', on_loopback)
    with pytest.raises(ConfigError, match='set token.*or allow_anonymous'), serving(tmp_path, host='0.0.0.0'):
        pass
    for settings in ({}, {'host': '0.0.0.0', 'token': TOKEN}, {'host': '0.0.0.0', 'allow_anonymous': 'true'}):
        with serving(tmp_path, **settings):
            pass
    assert asked == ['127.0.0.1', '0.0.0.0', '0.0.0.0']


def test_a_port_in_use_is_named(idle, tmp_path):
    port = httpx.URL(idle.url).port
    with pytest.raises(FlingError, match=f'cannot listen on 127.0.0.1, port {port}'), serving(tmp_path, port=port):
        pass


def test_tls(tmp_path, certificate):
    with pytest.raises(ConfigError, match='not a PEM certificate'), serving(tmp_path, tls_cert='local.properties'):
        pass
    with serving(tmp_path, **certificate) as untrusting:
        with pytest.raises(httpx.ConnectError, match='CERTIFICATE_VERIFY_FAILED'):
            untrusting.get('available')
        with Api(untrusting.url, ssl.create_default_context(cafile=certificate['tls_cert'])) as api:
            assert answer(api.upload([1, 2])) == (200, 'true')


def test_a_second_server_cannot_use_the_folder(tmp_path, spawn):
    properties = set_up(tmp_path)
    first = spawn('serve', properties)
    with Api(first.url()) as api:
        assert api.upload([1, 2]).json()
        assert 'is in use by another fling process' in spawn('serve', properties).finish(status=2)
        assert api.status()['updates'] == 1
