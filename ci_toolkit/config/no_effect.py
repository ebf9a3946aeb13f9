"""Finds the keys and flags that have no effect where they stand."""

from collections.abc import Iterator, Mapping

from ci_toolkit.model.config import Config, Lane, Runnable, Suite

_RETRY_KEYS = ("max_attempts", "retry_wait_seconds", "retry_on", "retry_never")
_RETRY_FLAGS = (*_RETRY_KEYS, "retry_timeouts", "retry_timeout_increase")
_SHARING_KEYS = ("pack_by_memory", "jobs_per_device", "device_marks")
_PACKING_KEYS = ("memory_mb", "device_memory_mb", "max_sharers")


def without_effect(
    config: Config, tables: Mapping[str, Runnable], flags: Mapping[str, str]
) -> list[str]:
    """A warning for each. `tables` have the flags applied, and `flags` are by their keys."""
    warnings: dict[str, str] = {}
    for name, table in tables.items():
        place = f"{type(table).__name__.lower()}s.{name}"
        written = {key: f"`{key}` in [{place}]" for key in config.written.get(place, ())}
        given = {**written, **flags}
        for keys, why in _unused_keys(table):
            warnings |= {given[key]: why for key in keys if key in given}
        # Only the flags count, since such keys may be meant for a run with --enable-retry.
        for key in () if getattr(table, "enable_retry", False) else flags.keys() & _RETRY_FLAGS:
            warnings.setdefault(flags[key], "without --enable-retry")
    return [f"{subject} has no effect {why}." for subject, why in sorted(warnings.items())]


def _unused_keys(table: Runnable) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(table, Suite):
        if not table.preload:
            yield ("fast_exit", "preload_exclude"), "without `preload`"
        if not table.pack_by_memory:
            yield _PACKING_KEYS, "without `pack_by_memory`"
        if not table.files:
            yield ("est_time",), "without `files`"
    elif table.reuse == "traced" and not isinstance(table, Lane):
        yield ("reuse",), "beyond `exact` here, since a pipeline cannot be `traced`"
    if isinstance(table, Lane) and not table.spread:
        yield (*_SHARING_KEYS, "preload", "preload_exclude"), "without `spread`"
        if not table.is_by_test:
            yield ("restart_on",), "without `spread`, `test_timeout`, `enable_retry` or `reuse`"
        if not table.devices:
            yield ("backend", "device_ids"), "in a lane without `devices`"
