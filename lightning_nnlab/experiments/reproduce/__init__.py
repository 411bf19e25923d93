"""`nnlab reproduce`: test the papers' claims through the public callbacks and modules."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from lightning_nnlab._torch.checks import check_choice, check_int
from lightning_nnlab.experiments.reproduce.plan import load_topic, topic_names


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("nnlab reproduce", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="Without one, the experiments are listed.")
    parser.add_argument("--quick", action="store_true", help="A few steps on digits, to see that it runs.")
    parser.add_argument("--only", nargs="+", metavar="STUDY", help="Run these studies of the experiment.")
    parser.add_argument("--root", default="datasets", help="Where torchvision keeps or downloads datasets.")
    parser.add_argument("--cifar10", metavar="FOLDER", help="Read CIFAR-10 from FOLDER/{train,test}/CLASS/.")
    parser.add_argument("--out", type=Path, default=Path("lightning_logs/reproduce"))
    parser.add_argument("--jobs", type=int, help="Runs at a time, each on one core. By default, up to 8.")
    options = parser.parse_args(argv)
    if not options.names:
        for name in topic_names():
            print(f"{name:<20}{load_topic(name).title}")
        return
    jobs = min(os.cpu_count() or 1, 8) if options.jobs is None else check_int("--jobs", options.jobs, 1)
    topics = [load_topic(check_choice("NAME", x, topic_names()), options.quick) for x in options.names]
    for study in options.only or ():
        check_choice("--only", study, [each.name for topic in topics for each in topic.studies])

    from lightning_nnlab.experiments.report import tensorboard_command
    from lightning_nnlab.experiments.reproduce import figure, tables
    from lightning_nnlab.experiments.reproduce.schedule import Scheduler
    from lightning_nnlab.experiments.reproduce.sources import Sources

    with Scheduler(Sources(options.root, options.cifar10, options.quick), jobs) as scheduler:
        for topic in topics:
            folder = options.out / (topic.name + "_quick" * options.quick)
            studies = [x for x in topic.studies if not options.only or x.name in options.only]
            results = [(study, scheduler.run(study, folder)) for study in studies]
            if not results:
                continue
            text = "\n\n".join(tables.markdown(*each) for each in results)
            if options.quick:
                text = f"A quick run: these figures test no claim.\n\n{text}"
            (folder / "results.md").write_text(f"# {topic.title}\n\n{text}\n", encoding="utf-8")
            figure.draw(results).savefig(folder / "figure.png", dpi=90)
            print(text, f"The figure is {folder / 'figure.png'}", sep="\n\n")
            print(tensorboard_command(folder), end="\n\n", flush=True)
