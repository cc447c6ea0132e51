"""Produces the tables of docs/training.md: methods and ablations, transfer to unseen domains, and learning curves.

Each method tries 8 hyperparameter settings on the validation split, then runs 5 seeds on 80 held-out issues per domain.
"""

import argparse

import msgspec

import fabula

CURVE_BUNDLE_COUNTS = (6, 18, 48, 450)  # the main table has 150


def print_table(title, *methods, **options):
    result = fabula.life_train(*methods, trials=8, seeds=5, test_issues=80, **options)
    print(msgspec.json.encode({"table": title, "result": result}).decode(), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["main", "transfer", "curves"])
    match parser.parse_args().table:
        case "main":
            print_table("main", ["main", "ablations"])
        case "transfer":
            print_table("transfer", ["main"], train_on=["travel", "shopping"], test_on=["health", "renovation"])
        case "curves":
            for bundles in CURVE_BUNDLE_COUNTS:
                print_table(f"{bundles} bundles", bundles=bundles)
