import importlib
import os
import sys
import tempfile
from pathlib import Path

NAMES = [
    "headline",
    "scheduling",
    "overhead",
    "warm",
    "spreading",
    "starting",
    "sharing",
    "compiling",
    "packing",
    "reusing",
    "replaying",
    "scanning",
    "partitioning",
    "scaling",
    "history",
    "triaging",
    "fetching",
    "parsing",
    "pipelining",
    "bundling",
    "many_hosts",
]

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"unknown: {', '.join(unknown)}. Choose from: {', '.join(NAMES)}")
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
for name in sys.argv[1:] or NAMES:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CI_TOOLKIT_LEASE_DIR"] = f"{scratch}/leases"
        os.environ["CI_TOOLKIT_CACHE"] = f"{scratch}/compiled"
        print(f"\n## {name}\n")
        for measure, figure in importlib.import_module(f"benchmarks.{name}").measure(Path(scratch)):
            print(f"| {measure} | {figure} |", flush=True)
