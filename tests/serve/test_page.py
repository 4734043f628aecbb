import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from serve.kit import Clock, serving, set_up

TOKEN = 'correct-horse-battery'
NO_SCORE = 'none; fling cannot run a DL4J model'
BROWSER = shutil.which('chromium') or shutil.which('chromium-browser')


@pytest.mark.skipif(BROWSER is None, reason='needs chromium on PATH')
def test_the_status_page_in_a_browser(tmp_path):
    clock, errors = Clock(), []
    set_up(tmp_path)
    markup = '<img src=x onerror=alert(1)>'
    past = {'modelVersion': 'round_0', 'startDate': 0, 'closeDate': 1, 'updates': 7, 'outcome': markup}
    opened = {'modelVersion': 'round_1', 'startDate': 1538895785617, 'endDate': 1538985846617, 'minUpdates': 2}
    (tmp_path / 'model/currentRound.json').write_text(json.dumps(opened | {'pastRounds': [past]}))
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        page = browser.new_page(http_credentials={'username': '', 'password': TOKEN})
        page.on('pageerror', lambda error: errors.append(error))
        page.on('console', lambda message: errors.append(message.text))
        with serving(tmp_path, clock=clock, token=TOKEN) as api:
            api.headers['Authorization'] = f'Bearer {TOKEN}'
            api.upload([0.123456, 1], 424242, modelVersion='round_1', updateId='phone-of-ada')
            page.goto(api.url)
            expect(page.locator('dd')).to_have_text(
                ['0 (round_1)', '1 of 2', '1 d 01:01:01', 'avg', NO_SCORE, '0 since the server started', 'none yet']
            )
            shown = page.content() + api.get('status').text
            assert not any(trace in shown for trace in ('123456', '424242', 'phone-of-ada', '127.0.0.1'))

            clock.now += 60
            api.upload([1, 1], modelVersion=markup)
            api.upload([1, 1])
            expect(page.locator('dd')).to_contain_text(['1 (round_20181007_070405)', '0 of 2', '00:10:00', '1 since'])
            expect(page.locator('#causes td')).to_contain_text(['1', '0', '409', markup])
            rows = [row.locator('td').all_inner_texts() for row in page.locator('#rows tr').all()]
            assert [[row[0], *row[2:4]] for row in rows] == [['0', '2', 'model updated'], ['round_0', '7', markup]]
            expect(page.get_by_role('alert')).to_be_hidden()
            assert not errors
        expect(page.get_by_role('alert')).to_contain_text('does not answer')
        with serving(tmp_path, clock=clock, token=f'another-{TOKEN}', port=api.url.rpartition(':')[2]):
            expect(page.get_by_role('alert')).to_contain_text('wants a token')
        browser.close()
