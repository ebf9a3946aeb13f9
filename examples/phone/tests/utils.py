import os
import subprocess
from pathlib import Path

PROGRAMS = Path(__file__).parents[1] / "llama_cpp_bundle" / "bin"
#: What is left here comes back with the job's logs.
LOGS = Path(os.environ.get("CI_DEVICE_LOGS", "/data/local/tmp/QDC_logs"))


def run(program, *arguments):
    output = subprocess.check_output([PROGRAMS / program, *arguments], text=True)
    with (LOGS / f"{program}.log").open("a") as log:
        log.write(output)
    return output
