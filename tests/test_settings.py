from importlib import resources
from pathlib import Path

import pytest

from bronx_gnn.config import dotted, resolve
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.errors import BadInput
from bronx_gnn.pipeline.plan.settings import resolve_settings
from bronx_gnn.reproduce.published import DATASETS
from docs import generate_settings
from tests.released import stored


def settings(preset="none", text=None, overrides=(), dataset="cora", fixed=None):
    if text is not None:
        Path("my.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    sources = SettingsSources.parse(preset, None if text is None else Path("my.yaml"), overrides, {})
    return resolve_settings(sources, dataset, fixed=fixed)


def test_later_wins():
    text = "diffusion: {source: 0.25}\ntrain.epochs: 7"
    assert settings().diffusion.source == 1
    assert settings("paper").diffusion.source == 0
    assert settings("tuned", dataset="paper").diffusion.source == 1
    assert settings("paper", text).diffusion.source == 0.25
    last = settings("paper", text, ["diffusion.source=3", "diffusion.source=2"])
    assert (last.diffusion.source, last.train.epochs, last.train.consistency) == (2, 7, 0)


@pytest.mark.parametrize(
    ("folder", "preset", "kind"), [("tuned", "tuned", "bronx"), ("paper", "paper", "bronx"), ("baselines", None, "gcn")]
)
def test_every_value_of_every_preset_takes_effect(folder, preset, kind):
    files = list((resources.files("bronx_gnn.config") / "presets" / folder).iterdir())
    assert len(files) >= 5
    for file in files:
        found = dotted.flatten(settings(preset, overrides=[f"model.kind={kind}"], dataset=file.stem))
        assert resolve.read_file(file).items() <= found.items()
        assert found != dotted.flatten(settings("none", overrides=[f"model.kind={kind}"], dataset=file.stem))


@pytest.mark.parametrize(
    "run",
    ["0.1.0/classification", "0.2.0/classification", "0.3.0/likeness", "0.4.0/components", "0.5.0/reconstruction"],
)
def test_no_preset_changes_what_the_settings_of_a_released_run_mean(run):
    text = (stored.HERE / run / "config.yaml").read_text()
    for graph in DATASETS:
        assert settings("tuned", text, dataset=graph) == settings("none", text, dataset=graph)


def test_written_settings_read_back_the_same():
    chosen = settings(overrides=["train.kl_weight=1e-7", "data.source=no: 'yes' ü", "seed=123456789012"])
    assert settings("paper", resolve.to_yaml(chosen)) == chosen


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_with_a_bare_exponent_is_read(encoding):
    assert settings(text="train:\r\n  kl_weight: 1e-5\r\nmodel:\r\n".encode(encoding)).train.kl_weight == 1e-5


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("train.epoch=3", 'Did you mean "train.epochs"'),
        ("epochs=3", 'Did you mean "train.epochs"'),
        ("train.epochs", "key=value"),
        ("train.epochs=0", "train.epochs=0 is not allowed: it should be greater than or equal to 1"),
        ("train.epochs=many", "valid integer"),
        ("halo.mode=exakt", "'exact' or 'sampled'"),
        ("diffusion.time=nan", "diffusion.time=nan"),
        ("model.node_dropout=1", "less than 1"),
        ("model.heads=5", "not a multiple of model.heads=5"),
        ("partition.parts=some", "or should be 'auto'"),
    ],
)
def test_a_bad_key_or_value_is_refused(cli, override, phrase):
    cli("run", "--set", override).refused(phrase)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("train: {epochs: 1", "line 1"),
        ("- 1", "keys and values"),
        ("train: {epochs: 1}\ntrain: {samples: 1}", 'line 2: "train" appears twice'),
        ("train: {epochs: yes}", "should be a number"),
        ("seed: !!python/object/apply:os.getpid []", "constructor"),
        ("version: 99", "Upgrade"),
        (b"\x89PNG\x00\xff", "not YAML text"),
    ],
)
def test_a_bad_file_is_refused(text, phrase):
    with pytest.raises(BadInput, match=phrase):
        settings(text=text)


def test_shards_override_a_file_and_refuse_a_flag():
    fixed = {"data.split_seed": 4}
    assert settings(text="data: {split_seed: 1}", fixed=fixed).data.split_seed == 4
    assert settings(overrides=["data.split_seed=4"], fixed=fixed).data.split_seed == 4
    with pytest.raises(BadInput, match=r"made with data\.split_seed=4, not 1"):
        settings(overrides=["data.split_seed=1"], fixed=fixed)


def test_the_settings_page_is_current():
    assert Path(generate_settings.__file__).with_name("settings.md").read_text() == generate_settings.page()
