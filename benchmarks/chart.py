"""Draws the README's chart from the tables of `policy`."""

from matplotlib.figure import Figure
from vector import LIMIT


def draw(tables, path):
    figure = Figure(figsize=(11, 3.1), layout="constrained")
    for axes, table in zip(figure.subplots(1, len(tables), sharey=True), tables, strict=True):
        names = [name for name in table.samples if not name.startswith(LIMIT)]
        shares = [100 * table.ratio(name, LIMIT) for name in names]
        colours = ["#1b6ca8" if "envherd" in name else "#dddddd" if "C++" in name else "#999999" for name in names]
        axes.bar_label(axes.barh(names, shares, color=colours), fmt="%.0f%%", padding=2, fontsize=9)
        axes.axvline(100, color="black", linewidth=0.8, linestyle=":")
        axes.set(title=table.title, xlim=(0, max(115, 1.25 * max(shares))), xticks=[], ylim=(len(names) - 0.4, -0.6))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(left=False)
    figure.supxlabel(
        "Env steps a second, as a share of the limit (dotted): a loop and a policy on each core", fontsize=10
    )
    figure.savefig(path, dpi=110)
