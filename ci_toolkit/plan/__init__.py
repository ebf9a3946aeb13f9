"""Decides what a run does: select, partition, reuse and order. Jobs are built from the result."""

from ci_toolkit.plan.stages import PlanRequest, RunPlan, Share, plan, split

__all__ = ["PlanRequest", "RunPlan", "Share", "plan", "split"]
