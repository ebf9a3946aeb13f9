"""How a framework's compile cache is described."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Cache(NamedTuple):
    name: str
    #: The variable that names its folder.
    variable: str
    #: A variable whose value goes into its own key, which leaves some code out. Without one, the
    #: cache is off unless the user gives it a folder.
    salted_by: str = ""
    #: A glob for the products that it finds by that key, in its folder.
    products: str = ""
    #: The variables that make its own key safe in a folder of the user's.
    in_their_folder: Mapping[str, str] = {}
    #: The variables that switch off the layers that skip the user's code.
    for_tracing: Mapping[str, str] = {}
