"""A 1 GB tree: torch's own shared libraries, and random weights in bf16 and in 4-bit blocks."""

import importlib.util
import shutil
from pathlib import Path

import numpy

from benchmarks.harness import Rows, repository, run

COPY_THEN_ZIP = (
    "import shutil; shutil.make_archive('theirs', 'zip', shutil.copytree('pkg', 'staged'))"
)
SHARD = 50_000_000


def measure(scratch: Path) -> Rows:
    folder = repository(scratch / "tree", "[bundles.b]\nfiles = [{ from = 'pkg' }]\n")
    libraries = Path(importlib.util.find_spec("torch").origin).with_name("lib")
    shutil.copytree(libraries, folder / "pkg/lib")
    generator = numpy.random.default_rng(0)
    library_size = size = sum(path.stat().st_size for path in libraries.iterdir() if path.is_file())
    while size < 10**9:
        if size // SHARD % 2:
            floats = generator.normal(0, 0.02, SHARD // 2).astype("float32")
            weights = (floats.view("uint32") >> 16).astype("uint16").tobytes()
        else:
            weights = generator.bytes(SHARD)
        size += (folder / f"pkg/weights-{size}.bin").write_bytes(weights)
    theirs = run(folder, "python3", "-c", COPY_THEN_ZIP)
    ours = run(folder, "ci-toolkit", "bundle", "b", "--out", "ours.zip")
    growth = (folder / "ours.zip").stat().st_size / (folder / "theirs.zip").stat().st_size - 1
    yield (
        f"{size / 1e9:.1f} GB, of which {library_size / 1e9:.1f} are libraries",
        f"{theirs.seconds / ours.seconds:.1f}x faster ({ours.seconds:.0f} s), "
        f"size {growth:+.1%}, {ours.megabytes:.0f} MB",
    )
