"""The collector for lanes: one pytest invocation, with what must happen before it."""
