backends = []


def backends_are_initialized():
    return bool(backends)
