import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_link_leads_to_a_file():
    targets = [page.parent / link for page in PAGES for link in re.findall(r"\]\(([^)#:]+)\)", page.read_text())]
    assert len(targets) > 5
    assert [target for target in targets if not target.exists()] == []


def test_the_python_example_runs():
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/method.md").read_text(), re.DOTALL)
    exec(example, names := {})
    assert names["weights"].grad.shape == (4, 8)
