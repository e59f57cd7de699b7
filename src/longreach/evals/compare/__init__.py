"""Trains architectures on equal terms over several seeds, and reports how they differ."""

from longreach.evals.compare.campaign import run_plan, saved_plan
from longreach.evals.compare.finished import compare_runs
from longreach.evals.compare.plan import Plan, load_plan
from longreach.evals.compare.results import Comparison

__all__ = ["Comparison", "Plan", "compare_runs", "load_plan", "run_plan", "saved_plan"]
