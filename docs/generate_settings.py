"""Write `settings.md` from the settings' own definitions. `make docs` runs it."""

from pathlib import Path

from bronx_gnn.config.defaults import MANY_LABELS
from bronx_gnn.config.schema import Section, Settings

INTRODUCTION = """\
# Settings

<!-- Generated from bronx_gnn/config/schema.py by `make docs`. -->

Most runs need no setting, since [the defaults follow the graph](method.md#defaults).
To change one, pass `--set key=value`, or put it in a file for `--config`.
A flag or `--set` wins over that file, the file wins over a preset, and a preset wins over the defaults.

```yaml
# bronx run cora --config my.yaml --set train.epochs=200
model: {width: 64}
diffusion:
  time: 4
```

| `--preset` | Meaning |
| --- | --- |
| `tuned` (the default) | The data set's file in `bronx_gnn/config/presets/`, if any. It says how it was chosen. |
| `paper` | [The paper's ingredients alone](method.md#where-it-departs-from-the-paper), with settings found for them. |
| `none` | The defaults alone. |

A run's `config.yaml` holds every setting as resolved, so `bronx run --config RUN/config.yaml` repeats the run.
A setting that is fixed when the shards are made overrides a file's value, with a warning, and refuses a flag's.

Some defaults differ where labels are many: 100 training nodes or more for each class, on average. With many labels
and under 16 features, there is also no input dropout.
"""
HEADER = "| Key | Default | With many labels | Meaning |\n| --- | --- | --- | --- |\n"
COMMON = (
    *("seed", "data.task", "data.positive", "data.unknown_nodes", "data.split_seed", "tables.unlabelled"),
    *("partition.parts", "halo.mode", "model.blocks", "model.width", "model.members", "model.trees"),
    *("train.epochs", "train.learning_rate", "train.patience", "train.monitor", "train.class_weights"),
    *("eval.coverage", "eval.threshold", "eval.drift"),
)


def rows(section: Section, prefix: str = "") -> dict[str, str]:
    lines = {}
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, Section):
            lines |= rows(value, f"{name}.")
        else:
            values = (value, MANY_LABELS.get(prefix + name))
            defaults = " | ".join("" if each in (None, []) else f"`{each}`" for each in values)
            lines[prefix + name] = f"| `{prefix}{name}` | {defaults} | {' '.join(str(field.description).split())} |\n"
    return lines


def page() -> str:
    lines = rows(Settings())
    common = "".join(lines.pop(key) for key in COMMON)
    others = "".join(lines.values())
    return f"{INTRODUCTION}\n## The twenty most used\n\n{HEADER}{common}\n## The others\n\n{HEADER}{others}"


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
