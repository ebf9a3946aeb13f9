"""Turns pytest's reports into plain data, and changes them where a reader must see another."""

from __future__ import annotations

from typing import Any

import pytest

from ci_toolkit.inside.masking.mask import Mask

#: What the probe adds to a report, for its own use.
OWN_FIELDS = (
    *("ci_toolkit_path", "ci_toolkit_exceptions", "ci_toolkit_place"),
    *("ci_toolkit_statements", "ci_toolkit_off_device"),
)
_QUARANTINED = "quarantined"
#: The fields of a report that name its test.
_ID_FIELDS = ("nodeid", "location", "keywords")


class Serializer:
    def __init__(self, config: Any) -> None:
        self._config, self._hook = config, config.hook.pytest_report_to_serializable
        self.look_at_plugins()

    def look_at_plugins(self) -> None:
        """Plain pytest never calls the hook, so it is called only where another plugin has one."""
        names = {one.plugin_name for one in self._hook.get_hookimpls()}
        is_own = names <= {"runner", "reports", "subtests"}
        self._plain = (pytest.TestReport, pytest.CollectReport) if is_own else ()

    def data_of(self, report: Any) -> dict[str, Any]:
        if type(report) in self._plain:
            data = report._to_json()
            data["$report_type"] = type(report).__name__
        else:
            data = self._hook(config=self._config, report=report)
        for name in OWN_FIELDS:
            data.pop(name, None)
        return data  # type: ignore[no-any-return]

    def report_of(self, data: dict[str, Any]) -> Any:
        return self._config.hook.pytest_report_from_serializable(config=self._config, data=data)


def masked(value: Any, mask: Mask, is_id: bool = False) -> Any:
    if isinstance(value, str):
        return mask.id(value) if is_id else mask.text(value)
    if isinstance(value, dict):
        return {
            masked(key, mask, True): masked(item, mask, is_id or key in _ID_FIELDS)
            for key, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return type(value)(masked(item, mask, is_id) for item in value)
    return value


def excusing(report: Any) -> dict[str, Any]:
    """The fields that make pytest take a quarantined failure for an expected one."""
    if isinstance(report, pytest.CollectReport):
        return {"outcome": "skipped", "longrepr": (report.nodeid, 0, _QUARANTINED)}
    return {"outcome": "skipped", "wasxfail": _QUARANTINED}
