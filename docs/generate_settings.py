"""Write `settings.md` from the settings' own definitions. `make docs` runs it."""

from pathlib import Path

from bronx_gnn.config.defaults import MANY_LABELS
from bronx_gnn.config.schema import Section, Settings

INTRODUCTION = """\
# Settings

<!-- Generated from bronx_gnn/config/schema.py by `make docs`. -->

Later sources win: the defaults below, the preset, the `--config` file, then flags and `--set key=value`.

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

| Key | Default | With many labels | Meaning |
| --- | --- | --- | --- |
"""


def rows(section: Section, prefix: str = "") -> list[str]:
    lines = []
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, Section):
            lines += rows(value, f"{name}.")
        else:
            values = (value, MANY_LABELS.get(prefix + name))
            defaults = " | ".join("" if each in (None, []) else f"`{each}`" for each in values)
            lines.append(f"| `{prefix}{name}` | {defaults} | {' '.join(str(field.description).split())} |\n")
    return lines


def page() -> str:
    return INTRODUCTION + "".join(rows(Settings()))


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
