"""Injects faults into a fleet of real processes while stories run on it, then checks every log.

Two general workers, and one for Memory and the Narrator, serve simulated users and scripted players on a mock
provider. The order of the faults is seeded. The exit code is 1 if any check fails.

    .venv/bin/python benchmarks/chaos.py --faults 204 [--cluster]
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

from mocks import MockProvider, run_chaos

from fabula import testing

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=204)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cluster", action="store_true", help="use three primaries instead of one server")
    args, provider = parser.parse_args(), MockProvider()
    with testing.temporary_home(), tempfile.TemporaryDirectory() as directory:
        os.environ |= provider.get_environment() | {"OPENAI_API_KEY": "none"}
        report = asyncio.run(run_chaos(Path(directory), provider, **vars(args)))
    print(json.dumps(vars(args) | report))
    sys.exit(bool(report["wrong"]))
