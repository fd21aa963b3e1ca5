"""Time the command line as a user meets it: whole processes, beside LIBSVM's own tools.

python benchmarks/command_line.py DATA_FOLDER [--only small train predict reading]

The folder holds heart_scale, adult.{train,test}.libsvm.gz and magic.csv.gz. svm-train and
svm-predict come from Debian's libsvm-tools.
"""

import argparse
import gzip
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from jaxsvm.files.data import read_data

GAMMA = "0.0813"  # "scale" on adult; both tools get the number


def run(command: list[object]) -> tuple[float, str]:
    """The seconds that a process takes, and what it prints."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX")}
    began = time.perf_counter()
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed: {done.stderr}")
    return time.perf_counter() - began, done.stdout + done.stderr


def compare(name: str, ours: list[object], theirs: list[object], repeats: int) -> None:
    runs = [run([sys.executable, "-m", "jaxsvm", name, *ours]) for _ in range(repeats)]
    own, said = statistics.median(seconds for seconds, _ in runs), runs[0][1]
    peer, peer_said = run(theirs)
    print(f"{name}: {theirs[0]} {peer:.2f} s; jaxsvm {own:.2f} s ({peer / own:.1f}x)")
    for line in (said + peer_said).splitlines():
        if any(word in line.lower() for word in ("accuracy", "support vectors", "total nsv")):
            print(f"    {line}", flush=True)


def small(data: Path, work: Path, repeats: int) -> None:
    """A file on which nearly all the time goes to starting up."""
    commands = {
        "import jax": ["-c", "import jax"],
        "train": ["-m", "jaxsvm", "train", data, "-o", work / "small"],
        "predict": ["-m", "jaxsvm", "predict", work / "small", data],
    }
    for name, command in commands.items():
        seconds = statistics.median(run([sys.executable, *command])[0] for _ in range(repeats))
        print(f"{data.name}, {name}: {seconds:.2f} s", flush=True)


def reading(source: Path, has_header: bool, work: Path, repeats: int) -> None:
    lines = gzip.decompress(source.read_bytes()).splitlines()
    path, seconds = work / "rows", []
    for copies in (1, 10):
        path.write_bytes(b"\n".join(lines[:has_header] + lines[has_header:] * copies))
        seconds.append(min(timeit.repeat(lambda: read_data(path), number=1, repeat=repeats)))
    print(
        f"reading {source.name}: {len(lines) - has_header:,} rows {seconds[0]:.3f} s, "
        f"ten times as many {seconds[1]:.2f} s ({seconds[1] / seconds[0]:.1f}x)"
    )


def main() -> None:
    parts = ["small", "train", "predict", "reading"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder for the models, to time predict alone")
    args = parser.parse_args()
    if {"train", "predict"} & set(args.only) and not shutil.which("svm-train"):
        sys.exit("svm-train is not installed; on Debian: apt-get install libsvm-tools")
    if "predict" in args.only and "train" not in args.only and not args.keep:
        sys.exit("predict needs the models of train: run both, or give each the same --keep")

    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        ours, theirs = ((args.keep or work) / name for name in ("adult.jaxsvm", "adult.model"))
        train, test = work / "train", work / "test"
        for path in (train, test):
            packed = args.folder / f"adult.{path.name}.libsvm.gz"
            path.write_bytes(gzip.decompress(packed.read_bytes()))
        if "small" in args.only:
            small(args.folder / "heart_scale", work, args.repeats)
        if "train" in args.only:
            peer = ["svm-train", "-c", 1, "-g", GAMMA, "-m", 1024, train, theirs]
            compare("train", [train, "-o", ours, "--gamma", GAMMA], peer, args.repeats)
        if "predict" in args.only:
            outputs = work / "ours", work / "theirs"
            peer = ["svm-predict", test, theirs, outputs[1]]
            compare("predict", [ours, test, "-o", outputs[0]], peer, args.repeats)
            pairs = list(zip(*(path.read_text().split() for path in outputs), strict=True))
            print(f"    {sum(a != b for a, b in pairs)} of {len(pairs):,} predictions differ")
        if "reading" in args.only:
            reading(args.folder / "adult.train.libsvm.gz", False, work, args.repeats)
            reading(args.folder / "magic.csv.gz", True, work, args.repeats)


if __name__ == "__main__":
    main()
