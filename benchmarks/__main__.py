"""Print one table: brainbraid beside its peers, or on small inputs beside large ones."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.table import HEADINGS, line, run_part


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("table", choices=HEADINGS)
    parser.add_argument("parts", nargs="*", help="names of modules in that folder; by default all")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--quick", action="store_true", help="tiny inputs, only to show that the parts run")
    options = parser.parse_args()
    every = sorted(path.stem for path in (Path(__file__).parent / options.table).glob("[a-z]*.py"))
    headings = HEADINGS[options.table]
    lines = [line(*headings), line(*["---"] * len(headings))]
    for part in options.parts or every:
        # A process to each, so that none inherits another's thread settings or compiled code.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            lines += pool.submit(
                run_part, options.table, part, options.data.resolve(), options.quick
            ).result()
    print("\n".join(lines))


if __name__ == "__main__":
    main()
