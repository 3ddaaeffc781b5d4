"""Trains the arms of a study through `raypipe train`. Run again, it goes on where it stopped."""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Run:
    arm: str
    seed: int
    recipe: list[str]  # its name, and overrides
    fixed: tuple[str, ...] = ()  # overrides that the user's do not replace

    def folder(self, study: Path) -> Path:
        return study / f"{self.arm}-{self.seed}"


def study_parser(about: str, out: str, arms: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every arm")
    parser.add_argument("--out", type=_mounted_folder, default=Path(out), help="on a cluster, a shared one")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--arms", nargs="+", choices=arms, default=arms)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    return parser


def train_all(runs: list[Run], arguments: argparse.Namespace) -> None:
    with ThreadPoolExecutor(arguments.jobs) as pool:
        ended = list(pool.map(lambda run: _train(run, arguments.out, arguments.overrides), runs))
    if failed := [f"{run.folder(arguments.out)}.log" for run, ok in zip(runs, ended, strict=True) if not ok]:
        sys.exit(f"Some runs failed. See {', '.join(failed)}.")


def compare(folders: list[Path], study: Path, *flags: str) -> str:
    outputs = f"--plot={study}/curves.png", f"--out={study}/comparison.html"
    return raypipe("compare", *folders, *outputs, *flags)


def raypipe(*arguments: object) -> str:
    command = [sys.executable, "-m", "jobs.cli", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _mounted_folder(given: str) -> Path:
    if "://" in given:
        raise argparse.ArgumentTypeError(
            "a study keeps its logs beside its runs, so give a folder, not a URI"
        )
    return Path(given)


def _train(run: Run, study: Path, overrides: list[str]) -> bool:
    folder = run.folder(study)
    study.mkdir(parents=True, exist_ok=True)
    own = [f"run.name={run.arm}", f"run.seed={run.seed}", f"run.dir={folder}"]
    print(f"Training {folder}", file=sys.stderr, flush=True)
    with Path(f"{folder}.log").open("a") as log:
        command = [sys.executable, "-m", "jobs.train", *run.recipe, *overrides, *run.fixed, *own]
        return subprocess.run(command, stdout=log, stderr=log).returncode == 0
