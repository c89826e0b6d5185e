"""The order and the colours of the domain-by-class heat map, which is an HTML table."""

from matplotlib.colors import LinearSegmentedColormap, to_hex

from ovdu.data.split.drawing import Split
from ovdu.report.drawing import INK

_SHADES = LinearSegmentedColormap.from_list("accuracy", ["#fbeee6", "#a9cbe8", "#1d4f8a"])
_DARK_ABOVE = 70


def shade(accuracy: float) -> str:
    """The CSS of a cell."""
    return f"background:{to_hex(_SHADES(accuracy / 100))};color:{'#fff' if accuracy > _DARK_ABOVE else INK}"


def class_groups(split: Split) -> dict[str, list[str]]:
    """Seen classes, then unseen ones. What the edit of a foreign checkpoint saw is not known."""
    if not split.seen:
        return {"Classes": list(split.classes)}
    groups = {
        "Seen": [label for label in split.classes if label in split.seen],
        "Unseen": [label for label in split.classes if label not in split.seen],
    }
    return {title: labels for title, labels in groups.items() if labels}
