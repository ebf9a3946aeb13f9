"""The pytest plugins of a spread lane: one controller that reports, and workers that run tests."""
