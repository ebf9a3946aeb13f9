"""A host of NVIDIA GPUs. Run as a script it is `nvidia-smi`; imported by a test file, it is CUDA.

Its state is in the folder STAND_IN_GPUS. An allocation is a locked file in the ledger there, so it
ends with its process. `faults.json` lists, for each kind of call, what goes wrong in turn; the last
entry repeats.
"""

import contextlib
import fcntl
import json
import os
import random
import sys
import time

CHAOS = ["", "", "", "", "", "slow 0.3", "fail", "garbage", "partial"]


def create(folder, count=2, total=81559, name="NVIDIA H100 80GB HBM3", driver="570.86", **each):
    """Returns the variables for it. `each` may list `lost`, `silent`, `idle_mb`, `reserved_mb` or `compute_mode` for each GPU."""
    (folder / "ledger").mkdir(parents=True, exist_ok=True)
    gpus = [
        {"uuid": f"GPU-{n:04x}aa", "name": name, "total": total, "driver_version": driver}
        | {"compute_mode": "Default"}
        | {key: values[n] for key, values in each.items()}
        for n in range(count)
    ]
    (folder / "gpus.json").write_text(json.dumps(gpus))
    here = os.path.dirname(__file__)
    return {"STAND_IN_GPUS": str(folder), "PYTHONPATH": f"{here}:{here}/frameworks"}


def tool():
    return f'#!/bin/sh\nexec "{sys.executable}" -IS "{__file__}" "$@"'


def install(repo, **facts):
    repo.env |= create(repo.root.parent / "gpus", **facts)
    repo.tool("nvidia-smi", tool())
    return repo.root.parent / "gpus"


def set_faults(repo, **faults):
    """The kinds are `list`, `memory`, `processes` and `loop`."""
    folder = repo.root.parent / "gpus"
    with _locked(folder):
        (folder / "faults.json").write_text(json.dumps(faults))


def allocate(megabytes):
    """Returns a file, whose closing frees the memory."""
    gpu = _my_gpu()
    with _locked(_path("")):
        _check_room(gpu, megabytes)
        name = f"{gpu['uuid']} {megabytes} {os.getpid()} {time.time_ns()}"
        entry = open(_path(f"ledger/{name}"), "w")  # noqa: SIM115
        fcntl.flock(entry, fcntl.LOCK_EX)
    return entry


def spike(megabytes):
    """An allocation that is over before any sample can see it."""
    with _locked(_path("")):
        _check_room(_my_gpu(), megabytes)


def await_reading():
    """Returns once a running `nvidia-smi --loop-ms` has printed what is allocated now."""
    # The call after the next one begins only when the next one has printed its lines.
    wanted, deadline = _loop_calls() + 2, time.monotonic() + 60
    while _loop_calls() < wanted:
        assert time.monotonic() < deadline, "nothing reads the devices' memory"
        time.sleep(0.01)


def _loop_calls():
    with open(_path("calls")) as calls:
        return calls.read().count("loop ")


def used_on_my_device():
    with _locked(_path("")):
        return _used(_my_gpu())


def count():
    return len(_read("gpus.json"))


def uuid_of_my_device():
    return _my_gpu()["uuid"]


def size_of_my_device():
    return _my_gpu()["total"]


def free_on_my_device():
    with _locked(_path("")):
        return _free(_my_gpu())


def _free(gpu):
    """From driver 510 on, what the driver reserves is neither used nor free."""
    return gpu["total"] - gpu.get("reserved_mb", 0) - _used(gpu)


def _my_gpu():
    return _read("gpus.json")[int(os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])]


def _check_room(gpu, megabytes):
    if megabytes > (free := _free(gpu)):
        raise RuntimeError(
            f"CUDA out of memory. Tried to allocate {megabytes}.00 MiB. GPU 0 has a total "
            f"capacity of {gpu['total']}.00 MiB of which {free}.00 MiB is free."
        )


def _path(name):
    return os.path.join(os.environ["STAND_IN_GPUS"], name)


def _read(name):
    with contextlib.suppress(FileNotFoundError), open(_path(name)) as file:
        return json.load(file)
    return {}


@contextlib.contextmanager
def _locked(folder):
    with open(os.path.join(folder, "lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _allocations(gpu):
    for name in os.listdir(_path("ledger")):
        uuid, megabytes, pid, _ = name.split()
        with open(_path(f"ledger/{name}")) as entry:
            try:
                fcntl.flock(entry, fcntl.LOCK_SH | fcntl.LOCK_NB)
                os.unlink(entry.name)
            except BlockingIOError:
                if uuid == gpu["uuid"]:
                    yield int(megabytes), int(pid)


def _used(gpu):
    return gpu.get("idle_mb", 1) + sum(megabytes for megabytes, _ in _allocations(gpu))


def _next_fault(kind):
    with _locked(_path("")):
        with open(_path("calls"), "a") as calls:
            calls.write(f"{kind} {os.getpid()}\n")
        faults = _read("faults.json")
        fault, *later = faults.get(kind) or [""]
        if later:
            with open(_path("faults.json"), "w") as file:
                json.dump(faults | {kind: later}, file)
        if not fault.startswith("chaos"):
            return fault
        return random.Random(f"{fault} {os.path.getsize(_path('calls'))}").choice(CHAOS)


def _lines(kind, fields, gpus):
    for index, gpu in enumerate(gpus):
        if gpu.get("lost"):
            yield f"Unable to determine the device handle for gpu 0000:0{index}:00.0: Unknown Error"
        elif kind == "list":
            yield f"GPU {index}: {gpu['name']} (UUID: {gpu['uuid']})"
        elif kind == "processes":
            # As in a container, the ids are those of another namespace.
            yield from (f"{gpu['uuid']}, {pid + 70000}" for _, pid in _allocations(gpu))
        else:
            memory = {"memory.used": _used(gpu), "memory.total": gpu["total"]}
            memory["memory.free"] = _free(gpu)
            facts = gpu | (dict.fromkeys(memory, "[N/A]") if gpu.get("silent") else memory)
            yield ", ".join(str(facts[field]) for field in fields)


def _answer(kind, fields):
    fault, gpus = _next_fault(kind), _read("gpus.json")
    if fault == "hang" or fault.startswith("slow"):
        time.sleep(120 if fault == "hang" else float(fault.split()[1]))
    if fault == "fail":
        print("Failed to initialize NVML: Driver/library version mismatch")
        sys.exit(18)
    with _locked(_path("")):
        lines = list(_lines(kind, fields, gpus))
    lines = {"garbage": ["ERR!"], "partial": lines[1:]}.get(fault, lines)
    print(*lines, sep="\n", flush=True)
    return 15 if any(gpu.get("lost") for gpu in gpus) else 0


def main(arguments):
    flags = dict(argument.partition("=")[::2] for argument in arguments)
    fields = flags.get("--query-gpu", "").split(",")
    while "--loop-ms" in flags:
        _answer("loop", fields)
        time.sleep(int(flags["--loop-ms"]) / 1000)
    return _answer("list" if "-L" in flags else "memory" if any(fields) else "processes", fields)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
