"""The two pictures in the docs."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.arms import OURS
from lightning_preempt._cli import demo

DOCS = Path(__file__).parents[1] / "docs"


def performance(results):
    stores = {
        "disk": "Local disk, 1.49 GB",
        "azurite": "Azurite behind the link, 0.26 GB",
        "minio": "MinIO behind the link, 0.26 GB",
    }
    measures = {"stall": "Training waits", "durable": "Until durable", "load": "Load"}
    figure = Figure((11, 6), layout="constrained")
    for row, (store, title) in zip(figure.subfigures(3), stores.items(), strict=True):
        row.suptitle(title, x=0.01, ha="left", fontweight="bold")
        seconds = results[store]["seconds"]
        for axes, (measure, label) in zip(row.subplots(1, 3, sharey=True), measures.items(), strict=True):
            medians = [statistics.median(times[measure]) if measure in times else 0 for times in seconds.values()]
            bars = axes.barh(
                list(seconds), medians, color=["#d95f02" if name == OURS else "#999999" for name in seconds]
            )
            axes.bar_label(bars, [f"{value:.2f} s" if value else "" for value in medians], padding=3)
            axes.set(title=label, xticks=[], xlim=(0, 1.25 * max(medians)), frame_on=False)
        axes.invert_yaxis()
    figure.savefig(DOCS / "performance.png", dpi=90)


def loss_curve():
    calm, attempts = demo.run_all(None, devices=1)
    figure = Figure((9, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(calm.losses.keys(), calm.losses.values(), color="#cccccc", linewidth=5, label="undisturbed")
    for number, attempt in enumerate(attempts, 1):
        label = f"attempt {number}, from step {attempt.began_at}"
        axes.plot(attempt.losses.keys(), attempt.losses.values(), linewidth=1, label=label)
    for step in demo.KILLS:
        axes.axvline(step, color="black", linestyle=":")
        axes.text(step + 2, 0.95 * max(calm.losses.values()), "SIGKILL")
    axes.set(xlabel="step", ylabel="training loss")
    axes.legend(frameon=False, loc="center right", bbox_to_anchor=(1, 0.62))
    figure.savefig(DOCS / "resume.png", dpi=90)
    return {"identical": calm.weights == attempts[-1].weights}
