"""Gives damaged inputs to each reader, and lists each distinct fault with the command that repeats it."""

import argparse
import faulthandler
import itertools
import sys
import tempfile
import time
from pathlib import Path
from random import Random

from scripts.fuzz import configs, datasets, operators, programs, records
from scripts.fuzz.trial import Outcome, Subject, attempt

SUBJECTS: dict[str, Subject] = {
    name: subject
    for module in (configs, datasets, programs, operators, records)
    for name, subject in module.SUBJECTS.items()
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m scripts.fuzz", description=__doc__)
    parser.add_argument("subjects", nargs="*", help=f"Default: all of {', '.join(SUBJECTS)}.")
    parser.add_argument("--seed", type=int, default=0, help="That of the first input; the others count up.")
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--seconds", type=float, default=10, help="CPU time for each subject. Default: 10.")
    extent.add_argument("--inputs", type=int, help="So many inputs for each subject.")
    parser.add_argument("--trace", action="store_true", help="Print each fault's traceback.")
    options = parser.parse_args()
    if unknown := set(options.subjects) - set(SUBJECTS):
        parser.error(f"no subject is called {min(unknown)}")
    faulthandler.enable()
    clean = [_fuzz(name, options) for name in options.subjects or SUBJECTS]
    return 0 if all(clean) else 1


def _fuzz(name: str, options: argparse.Namespace) -> bool:
    deadline = time.process_time() + options.seconds
    faults: set[str] = set()
    accepted = 0
    for count, seed in enumerate(itertools.count(options.seed), 1):
        outcome = _try_one(name, seed)
        accepted += outcome.accepted
        if outcome.fault and outcome.fault not in faults:
            faults.add(outcome.fault)
            print(f"  {outcome.fault}: python -m scripts.fuzz {name} --seed {seed} --inputs 1 --trace")
            print(outcome.trace if options.trace else f"    {outcome.trace.splitlines()[-1][:140]!a}")
        if count >= options.inputs if options.inputs else time.process_time() > deadline:
            break
    print(f"{name}: {count} inputs, {accepted} accepted, {len(faults)} faults", flush=True)
    return not faults


def _try_one(name: str, seed: int) -> Outcome:
    with tempfile.TemporaryDirectory(prefix=f"fuzz-{name}-{seed}-") as folder:  # outlives a crash
        return attempt(SUBJECTS[name](Random(seed), Path(folder)))


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())
