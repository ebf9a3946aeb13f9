"""Combines the parts' coverage data, reports on it, and says whether it meets the limit.

It is run as a script, by a Python that has coverage.py, with its settings as one JSON argument.
"""

import json
import sys
from importlib import import_module

#: Any other status but 0 means that the data could not be combined.
BELOW_THE_LIMIT, NOT_INSTALLED = 10, 11
REPORTS = ("xml", "json", "lcov", "html")


def main(encoded: str) -> int:
    try:
        coverage, results = import_module("coverage"), import_module("coverage.results")
    except ImportError:
        return NOT_INSTALLED
    given = json.loads(encoded)
    combined = coverage.Coverage(data_file=given["data_file"], config_file=given["config"])
    # Each part may have had the checkout at another path.
    combined.set_option("paths", {**combined.get_option("paths"), "ci-toolkit": given["tops"]})
    try:
        combined.combine(given["parts"], strict=True, keep=True)
        combined.save()
        total = combined.report(precision=given["precision"])
        for kind, path in given["reports"].items():
            getattr(combined, f"{kind}_report")(
                **{"directory" if kind == "html" else "outfile": path}
            )
    except coverage.CoverageException as error:
        print(error)
        return 1
    is_low = results.should_fail_under(total, given["limit"], given["precision"])
    print(f"the coverage is {total:.2f}%", flush=True)
    return BELOW_THE_LIMIT if is_low else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
