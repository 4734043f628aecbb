"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from support import python

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / 'README.md', ROOT / 'CONTRIBUTING.md', *sorted((ROOT / 'docs').glob('*.md'))]


def blocks(page):
    return re.findall(r'^```python\n(.*?)^```', page.read_text(encoding='utf-8'), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize('page', [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    """A page's blocks are one script. A block that starts with a file's name is that file instead."""
    script = []
    for block in blocks(page):
        named = re.match(r'# (\w+\.py)\n', block)
        if named:
            (tmp_path / named[1]).write_text(block, encoding='utf-8')
        else:
            script.append(block)
    (tmp_path / 'page.py').write_text('\n'.join(script), encoding='utf-8')
    python('page.py', cwd=tmp_path)


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r'```.*?```|`[^`\n]*`', '', page.read_text(encoding='utf-8'), flags=re.DOTALL)
    for target, anchor in re.findall(r'\]\((?!https?:)([^)#]*)#?([^)]*)\)', text):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r'^#+ (.*)', file.read_text(encoding='utf-8'), re.MULTILINE)
            assert anchor in [re.sub(r'[^\w\- ]', '', x.lower()).replace(' ', '-') for x in headings], anchor


def test_the_api_reference_is_current_and_complete():
    python(str(ROOT / 'scripts' / 'api-reference'), '--check')
