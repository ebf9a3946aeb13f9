import os

cuda = None if "torch" in os.environ.get("STAND_IN_CPU_BUILDS", "") else "12.8"
