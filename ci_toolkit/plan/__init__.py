"""Decides what a run does: select, partition, reuse and order. Jobs are built from the result."""

from ci_toolkit.plan.stages import Chunk, PlanRequest, RunPlan, plan, split

__all__ = ["Chunk", "PlanRequest", "RunPlan", "plan", "split"]
