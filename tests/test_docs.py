"""The manual's examples run, its links lead somewhere, and its site builds."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from support import python, run_script

from fling import cli
from fling.pipeline import Run
from fling.utils.registry_utils import CLIENT_REGISTRY

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / 'README.md', ROOT / 'CHANGELOG.md', ROOT / 'CONTRIBUTING.md', *sorted((ROOT / 'docs').glob('*.md'))]


def blocks(page, language='python'):
    return re.findall(rf'^```{language}\n(.*?)^```', page.read_text(encoding='utf-8'), re.DOTALL | re.MULTILINE)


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
    run_script(tmp_path / 'page.py')


def test_the_steps_from_a_json_lines_file_to_an_adapter_work(tmp_path, monkeypatch, capsys):
    """The blocks run as they stand. A folder with the model's name on the Hub holds a tiny model instead."""
    import torch
    from tiny_models import tiny_bert

    page = ROOT / 'docs' / 'pretrained.md'
    (rows,), (commands,), (config, use, *_) = (blocks(page, language) for language in ('json', 'bash', 'py'))
    monkeypatch.chdir(tmp_path)
    tiny_bert(tmp_path / 'sentence-transformers' / 'all-MiniLM-L6-v2', positions=64)
    for name, text in {'tickets.jsonl': rows * 20, 'tickets.py': config, 'use.py': use}.items():
        Path(name).write_text(text, encoding='utf-8')
    for command in commands.splitlines():
        assert cli.main(shlex.split(command.removeprefix('fling '))) == 0
    predicted = re.search(r"invoice\.': (billing|bug) ", capsys.readouterr().out)[1]
    used = runpy.run_path('use.py')
    assert capsys.readouterr().out == f'{predicted}\n'
    inputs = used['tokenizer']('Please refund my last invoice.', return_tensors='pt')
    torch.testing.assert_close(used['logits'], Run('logging/tickets').model()(**inputs).logits)


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r'```.*?```|`[^`\n]*`', '', page.read_text(encoding='utf-8'), flags=re.DOTALL)
    for target, anchor in re.findall(r'\]\((?!https?:)([^)#]*)#?([^)]*)\)', text):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r'^#+ (.*)', file.read_text(encoding='utf-8'), re.MULTILINE)
            assert anchor in [re.sub(r'[^\w\- ]', '', x.lower()).replace(' ', '-') for x in headings], anchor


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_each_row_of_a_table_is_a_line_with_all_its_cells(page):
    text = re.sub(r'```.*?```|`[^`\n]*`|\\\|', '', page.read_text(encoding='utf-8'), flags=re.DOTALL)
    for table in re.findall(r'(?:^\|.*\n)+', text, re.MULTILINE):
        rows = table.splitlines()
        assert rows[1:] and re.fullmatch(r'[|: -]+', rows[1]) and len({row.count('|') for row in rows}) == 1, table


def test_the_site_builds_without_a_warning_and_the_index_lists_every_page(tmp_path):
    python('-m', 'mkdocs', 'build', '--strict', '--site-dir', tmp_path, cwd=ROOT)
    listed = set(re.findall(r'\]\(([\w.-]+\.md)\)', (ROOT / 'docs' / 'index.md').read_text(encoding='utf-8')))
    assert listed == {page.name for page in (ROOT / 'docs').glob('*.md')} - {'index.md'}


def test_the_readme_counts_the_algorithms():
    built_in = set(CLIENT_REGISTRY.names()) - set(CLIENT_REGISTRY.own) - {'base_client'}
    assert f'**{len(built_in)} [algorithms]' in (ROOT / 'README.md').read_text(encoding='utf-8')


def test_the_api_reference_is_current_and_complete():
    python(str(ROOT / 'scripts' / 'api-reference'), '--check')
