"""A plot of how a stack moved."""

import math
from collections.abc import Sequence

from mechkit.mechanisms.parameters import Parameter, Space
from mechkit.results import Estimate
from mechkit.runtime import PathLike, replacing


def write_drift(space: Space, results: Sequence[Estimate], path: PathLike) -> None:
    """A panel for each unit of the parameters that changed. Frames that are not `ok` are shaded."""
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.ticker import MaxNLocator

    poses = [None if result.status == "no_match" else result.params for result in results]
    changed = [p for p in space if any(pose and pose[p.name] != p.identity for pose in poses)]
    panels: dict[str, list[Parameter]] = {}
    for parameter in changed or space:
        panels.setdefault(parameter.unit, []).append(parameter)
    figure = Figure((7, 1 + 1.8 * len(panels)), layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    flagged = [(n - 0.5, 1) for n, result in enumerate(results) if result.status != "ok"]
    for axes, (unit, parameters) in zip(column, panels.items(), strict=True):
        for name in (parameter.name for parameter in parameters):
            values = [pose[name] if pose else math.nan for pose in poses]
            axes.plot(values, ".-", label=name.replace("$", r"\$"))
        if flagged:
            across = axes.get_xaxis_transform()
            axes.broken_barh(flagged, (0, 1), transform=across, color="mistyrose", label="not ok")
        axes.set_ylabel(unit.replace("$", r"\$"))
        axes.legend()
    column[-1].set_xlabel("frame")
    column[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=110)
