"""What a plan is made of. A registration, a lane's test file and a pipeline's cell are items."""

from msgspec import Struct

from ci_toolkit.model.result import Reason


class Item(Struct, frozen=True, kw_only=True):
    """Something that can be selected and put in a part."""

    id: str
    #: Its file or folder.
    path: str
    #: The estimate in the checkout, which decides the parts.
    est_time: float
    suite: str = ""
    backend: str = ""
    #: An estimate for each step. The history corrects these, so they decide only the order.
    step_times: tuple[float, ...] = ()
    #: The items that it waits for. They are selected with it, and stay in its part.
    after: tuple[str, ...] = ()
    skip: Reason | None = None
    #: It is skipped on every host, so it counts for nothing in its part.
    weightless: bool = False
