"""Imports a lane's libraries once, in the process from which its workers are forked.

`leader.py` runs in each pytest process, and tells of every library that the project begins to
import. `follower.py` runs in the warm parent, and imports it too, under the same variables and
path. `hidden.py` runs in a fork, and keeps each such import out of sight until it is asked for.
"""
