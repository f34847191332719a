"""The manual's snippets run, its links lead somewhere, and what it quotes is what the product gives."""

import json
import re
import shlex

import pytest

from tests.harness import ROOT, on_ranks
from zero_ext import cli
from zero_ext.config.settings import Settings, parse_section

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "benchmarks" / "README.md", *MANUAL]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def sections_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


# The gather and memory pages need a setting of their own, and are run by those parts' tests.
@pytest.mark.parametrize("page", ["configuration", "pipeline", "schedules", "architecture", "transformers", "ring"])
@pytest.mark.any_device
@on_ranks(2)
def test_python_snippets_run_in_order(page):
    names = {}
    for snippet in snippets(f"docs/{page}.md", "python"):
        exec(snippet, names)
    assert len(names) > 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_sections_commands_and_links(page, tmp_path, monkeypatch):
    for snippet in snippets(page, "json"):
        if snippet.startswith('"zero_ext"'):
            parse_section(json.loads(f"{{{snippet}}}")["zero_ext"])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ds.json").write_text('{"train_batch_size": 8, "zero_ext": {}}')
    for line in "".join(snippets(page, "sh")).splitlines():
        if line.startswith(("zero-ext check", "zero-ext schedule")):
            assert cli.main(shlex.split(line, comments=True)[1:]) == 0
    for path, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not section or section in sections_of(target), f"{path}#{section}"


def test_the_configuration_page_shows_the_defaults_and_every_key():
    (shown,) = snippets("docs/configuration.md", "json")
    assert parse_section(json.loads(f"{{{shown}}}")["zero_ext"]) == Settings()
    text = (ROOT / "docs" / "configuration.md").read_text()
    for group, value in Settings().model_dump().items():
        for key in [f"{group}.{name}" for name in value] if isinstance(value, dict) else [group]:
            assert f"| `{key}` |" in text


def test_the_table_of_schedules_is_the_commands(capsys):
    cli.main(["schedule", "--ranks", "4", "--micro-batches", "8"])
    (quoted,) = snippets("docs/schedules.md", "text")
    assert quoted in capsys.readouterr().out
