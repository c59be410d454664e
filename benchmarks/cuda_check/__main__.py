import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import cuda_check
from benchmarks.cuda_check import epipolar, steps
from benchmarks.cuda_check.codegen import build, pretending
from worldengine.runtime.progress import tracked

ROOT = Path(__file__).parents[2]
LEAST_SAVING = 0.4
SHOWN = 8


def counts_at(commit):
    """The same count of another commit's code, in a process of its own."""
    with TemporaryDirectory() as tree:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=tree, check=True)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([tree, str(ROOT)])}
        command = [sys.executable, "-m", steps.__name__]
        return json.loads(subprocess.check_output(command, cwd=tree, env=environment))


def totals(counts):
    return [sum(column) for column in zip(*counts.values(), strict=True)]


def show(label, kernels, moved):
    print(f"  {label:34}{kernels:7,} kernels{moved / 1e9:9,.1f} GB")


def main():
    parser = argparse.ArgumentParser(description=cuda_check.__doc__.splitlines()[0])
    parser.add_argument(
        "--against",
        metavar="COMMIT",
        help=f"fail unless the default paths move {LEAST_SAVING * 100:.0f}%% less than it does",
    )
    parser.add_argument("--code", type=Path, metavar="FOLDER", help="keep the generated code here")
    arguments = parser.parse_args()

    print("Generating the code and counting.", flush=True)
    counts, codes = steps.count()
    codes += epipolar.codes()
    if arguments.code:
        arguments.code.mkdir(parents=True, exist_ok=True)
        for number, (function, code) in enumerate(codes):
            (arguments.code / f"{number:02}-{function}.py").write_text(code.text)
    kernels = {source: name for _, code in codes for name, source in code.sources.items()}
    built = Counter()
    with pretending():
        for source, name in tracked([*kernels.items()], "Building kernels"):
            built.update(build(name, source))
    print(f"{len(codes)} compilations of {', '.join(sorted({name for name, _ in codes}))}.")
    print("Kernels built:", ", ".join(f"{built[n]} for sm_{n}" for n in sorted(built)), flush=True)

    before, enough = counts_at(arguments.against) if arguments.against else {}, True
    print("Outside matrix products, convolutions and attention, at 832×480:")
    for case, count in counts.items():
        print(f"\n{case}")
        largest = sorted(count, key=lambda origin: -count[origin][1])
        for origin in largest[:SHOWN]:
            show(origin, *count[origin])
        show("the rest", *totals({origin: count[origin] for origin in largest[SHOWN:]}))
        show("in all", *totals(count))
        if before:
            saving = 1 - totals(count)[1] / totals(before[case])[1]
            show(f"at {arguments.against}", *totals(before[case]))
            print(f"  {saving:.1%} fewer bytes")
            enough &= saving >= LEAST_SAVING or bool(steps.CASES[case].turbo)
    if not enough:
        sys.exit(f"A default path saves less than {LEAST_SAVING:.0%} of the bytes.")


main()
