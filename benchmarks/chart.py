"""Draws the README's chart from the tables of `policy`."""

from matplotlib.figure import Figure
from policy import LOOP
from vector import LIMIT


def draw(tables, path):
    figure = Figure(figsize=(12, 5), layout="constrained")
    # Column by column, so that the last has the envs in plain Python.
    for axes, table in zip(figure.subplots(2, len(tables) // 2, sharex=True).T.flat, tables, strict=True):
        names = [name for name in table.samples if name not in (LIMIT, LOOP)] + [LIMIT]
        ratios = [table.ratio(name, LOOP) for name in names]
        colours = ["#1b6ca8" if "envherd" in name else "#dddddd" if name == LIMIT else "#999999" for name in names]
        bars = axes.barh(names, ratios, color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=9, bbox={"color": "white", "pad": 0})
        axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
        axes.set(title=table.title.partition(",")[0], xticks=[], ylim=(len(names) - 0.4, -0.6))
        axes.margins(x=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(left=False)
    figure.supxlabel(f"Env steps a second with a torch policy, as a multiple of {LOOP} (dotted)", fontsize=10)
    figure.savefig(path, dpi=110)
