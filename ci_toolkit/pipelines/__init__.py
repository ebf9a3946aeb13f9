"""The collector for pipelines: from example folders to cells that build, run and verify."""
