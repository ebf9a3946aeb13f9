"""Watches tests from inside their interpreter, and records what they ran.

Every file that starts cold pays for what `launch` imports, so those modules use only what an
interpreter has built in. A lane may run on Python 3.8, so what it imports works there too.
"""
