"""What a run makes of the classes: which is the positive one, what each weighs, and what to say of rare ones."""

import numpy as np

from bronx_gnn.config.schema import Settings
from bronx_gnn.errors import BadInput, suggest
from bronx_gnn.graph.vocabulary import Label, LabelInfo, Vocabulary
from bronx_gnn.partition.manifest import Manifest

_RARE = 0.1
"""Of the commonest class's training nodes."""
_OF_NUMBERS = ("val/nll", "val/rmse", "val/mae")
_OF_A_POSITIVE_CLASS = ("val/average_precision", "val/auroc")


def vocabulary_for(manifest: Manifest, settings: Settings) -> Vocabulary:
    if not manifest.splits["train"] or len(manifest.labels.classes) == 1:
        raise BadInput(f"{manifest.name} has no training labels of two classes or more. Label some nodes of each.")
    labels, features = manifest.labels, None if settings.data.features == "none" else manifest.features
    positive, weights = choose(labels, settings)
    return Vocabulary(
        classes=labels.classes, target=labels.target, features=features, positive=positive, class_weights=weights
    )


def choose(labels: LabelInfo, settings: Settings) -> tuple[int | None, list[float] | None]:
    """The positive class, and the weights."""
    monitor = settings.train.monitor
    if monitor != "val/nll" and (monitor in _OF_NUMBERS) != (labels.target is not None):
        kind = "a numeric label" if labels.target else "classes"
        raise BadInput(f"train.monitor={monitor} has no meaning for {kind}. Choose another.")
    if labels.target is not None:
        if settings.data.positive is not None or settings.train.class_weights != "none":
            raise BadInput("A numeric label has no classes. Leave out data.positive and train.class_weights.")
        return None, None

    positive = _positive(labels, settings.data.positive)
    if positive is None and monitor in _OF_A_POSITIVE_CLASS:
        raise BadInput(f"train.monitor={monitor} is for one class of the {len(labels.classes)}. Set data.positive.")
    return positive, _weights(labels, settings.train.class_weights)


def advice(labels: LabelInfo, vocabulary: Vocabulary, settings: Settings) -> list[str]:
    lines, counts = [], np.array(labels.train_nodes)
    if vocabulary.positive is not None:
        lines.append(f"The positive class is {vocabulary.classes[vocabulary.positive]!r} (data.positive).")
    if len(counts) and counts.min() < _RARE * counts.max():
        measure = "macro_f1" if vocabulary.positive is None else "average_precision"
        untried = {
            "train.class_weights=balanced": settings.train.class_weights == "none",
            f"train.monitor=val/{measure}": settings.train.monitor in ("val/nll", "val/accuracy"),
            "eval.conformal=per_class": settings.eval.conformal == "marginal",
        }
        if flags := " ".join(f"--set {setting}" for setting, applies in untried.items() if applies):
            lines.append(
                f"The class {labels.classes[counts.argmin()]!r} has {counts.min() / counts.sum():.2%} of the training "
                f"nodes, and accuracy will hide it. Consider: {flags}"
            )
    return lines


def _positive(labels: LabelInfo, given: str | None) -> int | None:
    if given is not None:
        return _position("data.positive", given, labels.classes)
    if len(labels.classes) != 2:
        return None
    first, second = labels.train_nodes
    return 0 if isinstance(labels.classes[0], str) and first < second else 1


def _weights(labels: LabelInfo, given: str) -> list[float] | None:
    if given == "none":
        return None
    counts = np.maximum(labels.train_nodes, 1)
    weights = 1 / counts if given == "balanced" else np.ones(len(counts))
    for pair in () if given == "balanced" else given.split(","):
        name, _, weight = pair.rpartition(":")
        weights[_position("train.class_weights", name.strip(), labels.classes)] = float(weight)
    return (weights * counts.sum() / (weights @ counts)).tolist()  # A training node weighs 1 on average.


def _position(key: str, name: str, classes: list[Label]) -> int:
    names = [str(each) for each in classes]
    for spelling in (str, str.lower):
        if spelling(name) in (known := [spelling(each) for each in names]):
            return known.index(spelling(name))
    raise BadInput(f'{key}: there is no class "{name}". {suggest(name, names[:50])}')
