import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_link_leads_to_a_file():
    targets = [page.parent / link for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert len(targets) > 5
    assert [target for target in targets if not target.exists()] == []


@pytest.mark.parametrize(("page", "results"), [("method.md", {"weights"}), ("python.md", {"again", "loss"})])
def test_the_python_examples_run(page, results):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        exec(example, names)
    assert results <= names.keys()
