"""The words in which every framework's module answers. They are texts, so that they can be sent."""

#: What a framework has done with the job's accelerator.
USED = "used"
#: The framework can see the device, and nothing has initialised it.
SEES = "sees"
BLIND = "blind"
#: The framework found no device, and went on with the CPU although nobody had asked for that.
FELL_BACK = "fell-back"

#: The questions whose answer we change, by giving a worker fewer devices or a shared one.
DEVICE_COUNT = "device-count"
FREE_MEMORY = "free-memory"
