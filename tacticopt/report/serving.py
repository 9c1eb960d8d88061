"""Sentences about a serving plan that the terminal and the HTML report share."""

from tacticopt.core.records.request import Target
from tacticopt.core.records.serving import ServingPlan, format_rate
from tacticopt.core.text import counted


def describe_devices(plan: ServingPlan, target: Target) -> str:
    devices = counted(plan.gpus, "machine" if target.backend == "cpu" else "GPU")
    total = format_rate(plan.gpus * plan.rate_per_s)
    return f"{devices} like this one for {total} requests/s, each taking an equal share"
