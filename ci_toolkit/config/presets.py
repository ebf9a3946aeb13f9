"""What a container needs for each kind of accelerator, as config keys that users can override."""

from typing import Any

#: A `dockerfile` with this prefix is one that ships with the toolkit.
SHIPPED = "toolkit:"

PRESETS: dict[str, dict[str, Any]] = {
    "tpu": {
        "backend": "tpu",
        "dockerfile": f"{SHIPPED}Dockerfile.tpu",
        "devices": ["/dev/vfio"],
        "shm_size": "100g",
        "cap_add": ["SYS_RESOURCE"],
        "memlock": 64 * 2**30,
        "lock_file": "/tmp/libtpu_lockfile",
        "env": {
            "TPU_CI": "true",
            "JAX_COORDINATOR_ADDRESS": "127.0.0.1",
            "JAX_PLATFORMS": "tpu,cpu",
            "PJRT_DEVICE": "TPU",
            "TPU_STDERR_LOG_LEVEL": "3",
            "TPU_MIN_LOG_LEVEL": "3",
        },
    },
    "gpu": {
        "backend": "cuda",
        "dockerfile": f"{SHIPPED}Dockerfile.gpu",
        "gpus": True,
        "shm_size": "32g",
    },
    "rocm": {
        "backend": "rocm",
        "devices": ["/dev/kfd", "leased"],
        "group_add": ["video", "render"],
        "shm_size": "32g",
    },
    "npu": {
        "backend": "npu",
        "devices": ["/dev/davinci_manager", "/dev/devmm_svm", "/dev/hisi_hdc", "leased"],
        "mounts": ["/usr/local/Ascend/driver:/usr/local/Ascend/driver:ro"],
        "shm_size": "32g",
    },
}
