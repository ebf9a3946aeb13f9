"""One row per vendor: how it names, finds and hides devices."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile

from msgspec import Struct

from ci_toolkit.devices import discovery
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.job import Device, Pool

Env = Mapping[str, str]
Narrow = Callable[[str, Sequence[str], Pool, Env], dict[str, str]]

#: What people and Slurm put in a visibility variable to say that there is no device.
NO_DEVICES = ("-1", "NoDevFiles", "none", "void")
_NO_SUCH_TILE = "255"
_TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}


def _plain(variable: str, ids: Sequence[str], pool: Pool, env: Env) -> dict[str, str]:
    return {variable: ",".join(ids)} if variable else {}


def _nvidia(variable: str, ids: Sequence[str], pool: Pool, env: Env) -> dict[str, str]:
    # nvidia-smi counts in bus order; CUDA does so only when told.
    order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if pool.discovered or pool.given else {}
    return {variable: ",".join(ids), **order}


def _amd(variable: str, ids: Sequence[str], pool: Pool, env: Env) -> dict[str, str]:
    """ROCR masks first and HIP indexes what is left, so exactly one layer is narrowed."""
    value = ",".join(ids)
    if not ids:
        # An empty HIP variable has meant "all", and torch raises if it lists more than ROCR's.
        inherited = {"CUDA_VISIBLE_DEVICES": ""} if "CUDA_VISIBLE_DEVICES" in env else {}
        return {"ROCR_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", **inherited}
    # HIP reads either. Helpers read CUDA's, for instance to derive a port.
    if variable != "ROCR_VISIBLE_DEVICES":
        return {"HIP_VISIBLE_DEVICES": value, "CUDA_VISIBLE_DEVICES": value}
    return {variable: value}


def _ascend(variable: str, ids: Sequence[str], pool: Pool, env: Env) -> dict[str, str]:
    # Ascend finds no device unless the ids are ascending.
    return {variable: ",".join(sorted(ids, key=int))}


def _intel(variable: str, ids: Sequence[str], pool: Pool, env: Env) -> dict[str, str]:
    if not ids:  # An empty mask means all devices.
        return {variable: _NO_SUCH_TILE, "ONEAPI_DEVICE_SELECTOR": "!*:gpu"}
    narrowed = {variable: ",".join(ids)}
    if "ONEAPI_DEVICE_SELECTOR" in env:  # It applies after the mask has renumbered.
        narrowed["ONEAPI_DEVICE_SELECTOR"] = "level_zero:" + ",".join(map(str, range(len(ids))))
    return narrowed


def _tpu(variable: str, ids: Sequence[str], pool: Pool, env: Env) -> dict[str, str]:
    if not ids:  # An empty list hides no chip, so the frameworks are told to use the CPU.
        return {"TPU_VISIBLE_CHIPS": "", "JAX_PLATFORMS": "cpu", "PJRT_DEVICE": "CPU"}
    if len(ids) == pool.on_host and variable not in env:
        return {}
    narrowed = {"TPU_VISIBLE_CHIPS": ",".join(ids)}
    if "TPU_VISIBLE_DEVICES" in env:
        narrowed["TPU_VISIBLE_DEVICES"] = ",".join(ids)
    if bounds := _TPU_BOUNDS.get(len(ids)):
        narrowed |= _tpu_bounds(bounds)
    return narrowed


def _tpu_bounds(chips: str) -> dict[str, str]:
    return {
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": chips,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": chips,
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "true",
    }


class Vendor(Struct, frozen=True):
    name: str
    #: Its visibility variables. The first that is inherited holds the pool.
    variables: tuple[str, ...]
    discover: Callable[[], list[Device]] = list
    narrow: Narrow = _plain
    #: Megabytes in use, by lease key.
    memory: Callable[[], dict[str, float]] = dict
    #: The form of an id. A malformed one hides itself and all after it.
    id_form: str = r"[0-9]+"
    #: A job takes one of these numbers of devices, as an aligned block.
    block_sizes: tuple[int, ...] = ()
    #: A variable that has already masked and renumbered the devices.
    outer_mask: str = ""
    #: The device node behind a lease key, as a pattern and its replacement.
    node: tuple[str, str] | None = None
    #: Variables that mean the same inside a container, which sees all of the host's nodes.
    carried: tuple[str, ...] = ()
    #: What Slurm calls its devices, where clusters agree on that.
    gres: str = ""
    #: The keys of the devices whose memory may be in use though no process has it.
    only_caching: Callable[[], set[str]] = set
    #: Its keys come from a tool, which one of two runs on a host may lack.
    by_tool: bool = False
    #: How many ids one discovered device may stand for.
    ids_per_device: int = 1
    #: Every process opens the nodes of all devices, so an open node says nothing.
    opens_all_nodes: bool = False
    #: Each device's model and size, by lease key.
    sizes: Callable[[], dict[str, discovery.Size]] = dict
    #: A command that prints "KEY, MEGABYTES IN USE" for each device, until it is ended.
    sampler: tuple[str, ...] = ()
    #: Each device's model and its driver's version, by lease key.
    versions: Callable[[], dict[str, str]] = dict
    #: The model of each device that has been found, by key. It starts no program.
    models: Callable[[], dict[str, str]] = dict
    #: Whether two processes can use each of these devices at once.
    can_share: Callable[[Sequence[Device]], bool] = lambda devices: True

    def variable(self, env: Env) -> str:
        return next((v for v in self.variables if v in env), "".join(self.variables[:1]))

    def job_environment(self, ids: Sequence[str], pool: Pool, env: Env) -> dict[str, str]:
        """The variables that show a job `ids` and nothing else, given what it inherits."""
        return self.narrow(self.variable(env), ids, pool, env)

    def node_of(self, device: Device) -> str | None:
        found = re.fullmatch(self.node[0], device.key) if self.node else None
        return found.expand(self.node[1]) if found and self.node else None

    def check_width(self, width: int, pool: Pool, subject: str) -> None:
        if self.block_sizes and width not in self.block_sizes:
            sizes = ", ".join(map(str, self.block_sizes))
            raise InputError(f"{subject} asks for {width} chips. Set devices to one of {sizes}.")
        if width > 1 and any(device.id.startswith("MIG-") for device in pool.devices):
            raise InputError(
                f"{subject} asks for {width} devices, but a process can use only one MIG "
                "instance. Give whole GPUs with --devices."
            )


_AMD = Vendor(
    "amd",
    ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    discovery.amd,
    _amd,
    discovery.amd_memory,
    id_form=r"[0-9]+|GPU-\w+",
    outer_mask="ROCR_VISIBLE_DEVICES",
    node=(r"renderD\d+", r"/dev/dri/\g<0>"),
    gres="gpu",
    opens_all_nodes=True,
    sizes=discovery.amd_sizes,
    sampler=discovery.AMD_SAMPLER,
    versions=discovery.amd_versions,
    models=lambda: {key: size.model for key, size in discovery.amd_sizes().items()},
)
VENDORS = {
    "cuda": Vendor(
        "cuda",
        ("CUDA_VISIBLE_DEVICES",),
        discovery.nvidia,
        _nvidia,
        discovery.nvidia_memory,
        id_form=r"[0-9]+|(?:GPU|MIG)-[\w/-]+",
        gres="gpu",
        only_caching=discovery.nvidia_only_caching,
        sizes=discovery.nvidia_sizes,
        sampler=discovery.NVIDIA_SAMPLER,
        versions=discovery.nvidia_versions,
        models=lambda: discovery.listed_models,
        can_share=discovery.nvidia_can_share,
        by_tool=True,
    ),
    "amd": _AMD,
    "rocm": _AMD,
    "npu": Vendor(
        "npu",
        ("ASCEND_RT_VISIBLE_DEVICES",),
        discovery.ascend,
        _ascend,
        node=(r"(?:davinci|npu-)(\d+)", r"/dev/davinci\1"),
    ),
    "xpu": Vendor(
        "xpu",
        ("ZE_AFFINITY_MASK",),
        discovery.intel,
        _intel,
        id_form=r"[0-9.]+",
        gres="gpu",
        by_tool=True,
        ids_per_device=2,
    ),
    "tpu": Vendor(
        "tpu",
        ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"),
        discovery.tpu,
        _tpu,
        block_sizes=(1, 2, 4, 8),
        can_share=lambda devices: False,
        node=(r"accel\d+|vfio/\d+", r"/dev/\g<0>"),
        carried=("TPU_VISIBLE_CHIPS", *_tpu_bounds("")),
    ),
    "musa": Vendor("musa", ("MUSA_VISIBLE_DEVICES",)),
    "mlx": Vendor("mlx", (), discovery.apple),
}


def vendor_of(backend: str) -> Vendor:
    return VENDORS.get(backend) or Vendor(backend, (f"{backend.upper()}_VISIBLE_DEVICES",))


def find_pool(backend: str, given: str | None, env: Env) -> Pool:
    """The pool from `given` ids, else the visibility variable, else discovery. It may be empty."""
    vendor = vendor_of(backend)
    try:
        found, failure = vendor.discover(), ""
    except discovery.ToolFailure as error:
        found, failure = error.healthy, str(error)
    variable = vendor.variable(env)
    listed = env.get(variable) if given is None else _checked(vendor, given)
    absent = []
    if listed is None:
        devices = found
    else:
        masked = vendor.outer_mask in env and variable != vendor.outer_mask
        outer = dict(enumerate(_ids(vendor, env[vendor.outer_mask]))) if masked else {}
        named: dict[str, str] = {}
        for id in _ids(vendor, listed):
            real = outer.get(int(id), id) if id.isdigit() else id
            if _is_absent(vendor, real, found) or (
                found and outer and id.isdigit() and int(id) not in outer
            ):
                absent.append(id)
            else:
                named.setdefault(_lease_key(vendor, real, found), id)
        devices = [Device(id, key) for key, id in named.items()]
    aligned = bool(vendor.block_sizes)
    if vendor.by_tool:
        aliases = {device.key: f"{vendor.name}-{device.id}" for device in found}
        devices = [Device(d.id, d.key, aliases.get(d.key, "")) for d in devices]
    how = (listed is None, len(found), failure, given is not None)
    return Pool(backend, tuple(devices), backend, aligned, *how, tuple(absent))


def _is_absent(vendor: Vendor, id: str, found: list[Device]) -> bool:
    """Whether discovery contradicts an id. One that it cannot judge is taken as given."""
    if not found or any(device.id == id for device in found):
        return False
    if id.isdigit():
        # A GPU in MIG mode is listed by its instances only.
        if not all(device.id.isdigit() for device in found):
            return int(id) >= len(found)
        return vendor.ids_per_device == 1 or int(id) >= vendor.ids_per_device * len(found)
    same_kind = [device.key for device in found if device.key[:4] == id[:4] and "/" not in id]
    has_mig = any(device.key.startswith("MIG-") for device in found)
    return (
        bool(same_kind)
        and not (has_mig and id.startswith("GPU-"))
        and not any(key.startswith(id) for key in same_kind)
    )


def _checked(vendor: Vendor, given: str) -> str:
    """A runtime silently drops a malformed id and all after it. In our own flag it is an error."""
    entries = [entry.strip() for entry in given.split(",") if entry.strip()]
    malformed = [entry for entry in entries if not re.fullmatch(vendor.id_form, entry)]
    if malformed and given.strip() not in NO_DEVICES:
        raise InputError(
            f"--devices (or CI_TOOLKIT_DEVICES) has {malformed[0]!r}, which is not a valid "
            f"{vendor.name} device id. List each id, with commas between them, as in 0,1,2,3."
        )
    return ",".join(entries)


def _ids(vendor: Vendor, listed: str) -> list[str]:
    entries = (entry.strip() for entry in listed.split(","))
    valid = takewhile(re.compile(vendor.id_form).fullmatch, entries)
    return [entry.lstrip("0") or "0" if entry.isdigit() else entry for entry in valid]


def _lease_key(vendor: Vendor, id: str, found: list[Device]) -> str:
    keys = [d.key for d in found if d.id == id or (not id[0].isdigit() and d.key.startswith(id))]
    return keys[0] if len(keys) == 1 else f"{vendor.name}-{id}"


def to_be_proven(pool: Pool | None, allow_cpu: bool) -> tuple[str, ...]:
    """The probe's `accelerator` setting: the vendor, and the variables that can hide its devices.

    It is empty for ids that discovery never saw, and where we know no framework for the vendor.
    """
    if not (pool and pool.on_host) or allow_cpu or pool.backend == "mlx":
        return ()
    vendor = vendor_of(pool.backend or "")
    return vendor.name, *vendor.variables


def models_of(pool: Pool) -> dict[str, str]:
    """By id. It is the empty string for a device whose model is not known."""
    told = vendor_of(pool.backend).models() if pool.backend else {}
    return {device.id: told.get(device.key, "") for device in pool.devices}
