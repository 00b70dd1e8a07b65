"""The chart of `run.py`'s results."""

import statistics

from matplotlib.figure import Figure

SHOWN = ("step_loop", "uniform_loop", "windows", "written_windows", "hindsight", "envs")
NAMES = {"reverb": "Reverb (served)", "torchrl": "TorchRL", "sb3": "Stable-Baselines3"}


def draw(results, titles, ours, path):
    figure = Figure(figsize=(11, 8.5), layout="constrained")
    for axes, workload in zip(figure.subplots(3, 2).flat, SHOWN):
        medians = {
            name: statistics.median(each) for name, each in results.get(workload, {}).items() if name != "limits"
        }
        labels = [f"replay-core, {ours[name]}" if name in ours else NAMES.get(name, name) for name in medians]
        bars = axes.barh(labels, list(medians.values()), color=["#1f6fb2" if n in ours else "#a0a6ad" for n in medians])
        axes.bar_label(bars, [f"{float(f'{value:.3g}'):,.0f}" for value in medians.values()], padding=3, fontsize=9)
        axes.set_title(titles[workload], loc="left", fontsize=11, fontweight="bold")
        axes.set_xticks([])
        axes.margins(x=0.3)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
