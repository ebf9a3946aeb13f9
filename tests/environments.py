"""Virtual environments with real pytest plugins and compilers. They are made once and kept."""

import fcntl
import hashlib
import subprocess
import sys

from tests.harness import BIN, need, need_python
from tests.servers import CACHE

PLUGINS = [
    *("pytest-asyncio", "pytest-benchmark", "pytest-cov", "pytest-dependency", "pytest-html"),
    *("pytest-json-report", "pytest-order", "pytest-randomly", "pytest-reportlog", "pytest-split"),
    *("pytest-rerunfailures", "pytest-testmon", "pytest-timeout", "hypothesis", "syrupy"),
]
ENVIRONMENTS = {
    f"pytest{major}{'-xdist' * xdist}": [f"pytest=={major}.*", *PLUGINS, *["pytest-xdist"] * xdist]
    for major in (8, 9)
    for xdist in (False, True)
}
#: Its packages go on the path of the tests' own Python, which has torch.
COMPILERS = "compilers"
#: The oldest releases whose caches we patch, and the last Triton whose cache we do not.
OLD_COMPILERS, UNKNOWN_TRITON = "old-compilers", "unknown-triton"
BUILDERS = "builders"
#: Its Python is 3.12, the first that traces functions.
TRACING = "tracing"
#: Each minor release of pytest that we support, and the last one that we do not.
TOO_OLD, *RELEASES = (
    f"pytest=={v}.*" for v in ["7.3", "7.4", "8.0", "8.1", "8.2", "8.3", "8.4", "9.0", "9.1", "9.2"]
)
_PACKAGES = ENVIRONMENTS | {
    **{release: [release] for release in (TOO_OLD, *RELEASES)},
    COMPILERS: ["jax", "triton"],
    OLD_COMPILERS: ["jax==0.4.35", "triton==3.5.0"],
    UNKNOWN_TRITON: ["triton==3.4.0", "setuptools"],
    TRACING: ["pytest", "pytest-cov", "jax", "triton", "setuptools"],
    BUILDERS: ["setuptools", "setuptools-scm"],
}


def python_of(name):
    need((BIN / "uv").exists(), "uv")
    packages, python = _PACKAGES[name], sys.executable
    if name == TRACING:
        need_python(python := "python3.12")
    home = (
        CACHE
        / f"{name.replace('==', '').rstrip('.*')}-{hashlib.sha256(f'{packages}{sys.version}'.encode()).hexdigest()[:8]}"
    )
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "environments.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "complete").exists():
            subprocess.run([BIN / "uv", "venv", "-qc", "-p", python, home], check=True)
            install = ["pip", "install", "-q", "--compile-bytecode", "-p", home, *packages]
            subprocess.run([BIN / "uv", *install], check=True)
            (home / "complete").touch()
    return home / "bin/python"


def packages_of(name):
    return next(python_of(name).parent.parent.glob("lib/*/site-packages"))


if __name__ == "__main__":
    for name in _PACKAGES:
        python_of(name)
