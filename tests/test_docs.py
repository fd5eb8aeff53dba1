import re
import sys
from pathlib import Path

import pandas as pd
import pytest
import typer

from bronx_gnn.api.serving import ServedRun
from bronx_gnn.cli.commands import app
from bronx_gnn.config.dotted import flatten
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Settings
from tests import manual
from tests.commands import BRONX, execute
from tests.graphs import small_graph
from tests.manual import PAGES, ROOT
from tests.runs import metrics_of
from tests.tables import frames


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_leads_to_a_file_and_its_heading():
    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text())]
    assert len(links) > 5
    for page, file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists(), page
        assert not anchor or anchor in anchors(target), page


def test_every_setting_that_is_named_exists():
    sections = "|".join(Settings.model_fields)
    named = {key for page in PAGES for key in re.findall(rf"[` ]((?:{sections})\.\w+)[=`]", page.read_text())}
    assert named - flatten(Settings()).keys() == {"model.prior", "model.posterior"}  # Attributes of a module.


def parse(arguments):
    command, rest = typer.main.get_command(app), list(arguments)
    while hasattr(command, "commands"):
        command = command.commands[rest.pop(0)]
    options = command.make_context("bronx", rest).params
    SettingsSources.parse(options.get("preset"), None, options.get("overrides") or (), {})
    return options


def test_every_command_parses_with_its_settings():
    found = [each for page in PAGES for words in manual.commands(page) if (each := manual.arguments_of_bronx(words))]
    assert len(found) > 20
    for arguments in found:
        if inner := parse(arguments).get("command"):  # That of a Kubernetes Job.
            parse(inner)


def type_in(cli, *pages):
    for words in (words for page in pages for words in manual.commands(ROOT / "docs" / page)):
        if "train" in words:  # `test_real_data.py` trains to the end.
            words += ["--set", "train.epochs=10", "--set", "eval.samples=4"]
        (cli(*words[1:]) if words[0] == "bronx" else execute(BRONX.with_name(words[0]), *words[1:])).ok()


def test_the_commands_on_cora_run_as_typed(cli, real_data):
    type_in(cli, "scaling.md", "uncertainty.md", "tracking.md")
    assert metrics_of("runs/a") == pytest.approx(metrics_of("runs/b"))
    assert metrics_of("runs/a")["val/accuracy"] > 0.5
    assert Path("edges.parquet").exists()


def test_the_commands_on_tables_run_as_typed(cli):
    for prefix, count in (("", 60), ("new-", 80)):
        edges, nodes = frames(small_graph(count))
        edges.to_csv(f"{prefix}payments.csv", index=False)
        nodes.drop(columns="part").rename(columns={"label": "fraud"}).to_csv(f"{prefix}accounts.csv", index=False)
    type_in(cli, "tables.md")
    assert len(Path("predictions.csv").read_text().splitlines()) == 1 + 80


def test_the_typed_example_runs_as_typed_and_its_edges_find_the_rings(cli):
    make, run = manual.commands(ROOT / "docs/typed.md")
    execute(sys.executable, ROOT / make[1]).ok()
    cli(*run[1:], "--no-tracking").ok()
    precision = pd.read_csv("runs/shop/report/baselines.csv").set_index("model")["average_precision"]
    assert precision["this model"] > 0.6 > 0.3 > precision["no edges"]


def test_the_tutorial_runs_as_typed_and_its_request_gets_the_same_answer(cli):
    page = ROOT / "docs/tutorial.md"
    make, dry_run, run, predict, explain, _ = manual.commands(page)
    assert manual.commands(ROOT / "docs/databases.md") == [make, dry_run, run]
    assert all(each in manual.commands(ROOT / "README.md") for each in (make, run[:-2]))
    execute(sys.executable, ROOT / make[1]).ok()
    cli(*dry_run[1:]).ok()
    assert not Path("runs").exists()
    cli(*run[1:], "--no-tracking", "--set", "train.epochs=5").ok()
    assert metrics_of("runs/churn")["test/auroc"] > 0.65
    Path("today.csv").write_text(*manual.blocks(page, "csv"))
    for words in (predict, explain):
        cli(*words[1:]).ok()
    names = {}
    exec(manual.blocks(page, "python")[1].partition("answer =")[0], names)
    [served] = ServedRun("runs/churn").predict(names["request"])["positive_probability"]
    assert served == pytest.approx(pd.read_csv("scores.csv")["positive_probability"][1], abs=1e-5)


def test_the_examples_in_time_run_as_typed_and_learn(cli):
    make, *others = manual.commands(ROOT / "docs/time.md")
    execute(sys.executable, ROOT / make[1]).ok()
    for words in others:
        cli(*words[1:], *(("--no-tracking", "--set", "train.epochs=15") if words[1] == "run" else ())).ok()
    assert metrics_of("runs/soon")["test/auroc"] > 0.7
    assert metrics_of("runs/back")["test/auroc"] > 0.7
    assert pd.read_csv("soon.csv")["account"].equals(pd.read_csv("questions.csv")["account"])


def test_the_commands_on_links_run_as_typed(cli):
    Path("pairs.csv").write_text("source,destination\n0,1\n")
    for words in manual.commands(ROOT / "docs/links.md"):
        cli(*words[1:], *(("--no-tracking", "--set", "train.epochs=15") if words[1] == "run" else ())).ok()
    assert metrics_of("runs/links")["test/auroc"] > 0.7
    assert len(pd.read_csv("partners.csv")) == 10 * 3000


@pytest.mark.parametrize(("page", "results"), [("method.md", {"weights"}), ("python.md", {"again", "loss"})])
def test_the_python_examples_run(page, results):
    names = {}
    for example in manual.blocks(ROOT / "docs" / page, "python"):
        exec(example, names)
    assert results <= names.keys()
