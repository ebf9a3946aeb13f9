"""The entry to all that runs in the user's interpreter.

start.py script|pytest FILE ARG…     runs a test file
start.py lane -m|pytest ARG…         runs pytest
start.py parent FD MODULE…           is a parent of keepers
start.py try BACKEND                 tries the devices with each framework

The test file takes this module over, so nothing here may be needed once `main` is called.
"""

import os
import sys

if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
    del sys.path[0]
# The toolkit need not be installed here, and its neighbours must not become importable.
sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))
__import__("ci_toolkit")
del sys.path[0]

if sys.argv[1] == "parent":
    from ci_toolkit.inside.keeping.parent import main
elif sys.argv[1] == "try":
    from ci_toolkit.inside.try_device import main
else:
    from ci_toolkit.inside.probing.launch import main

main(sys.argv[1:])
