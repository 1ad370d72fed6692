"""The requests that only read. Each is a command, an HTTP route and a page.

One that writes, sends or stops anything is not listed: it has a file in cli/commands/.
"""

from importlib import import_module

from gputally.reports.request import Request

# By command. They are named, not imported, so that a command loads only its own.
REQUESTS = {
    "overview": "overview.request:OverviewRequest",
    "ledger": "ledger.request:LedgerRequest",
    "statement": "statement.request:StatementRequest",
    "budgets": "budgets.request:BudgetsRequest",
    "free": "free.request:FreeRequest",
    "waits": "waits.request:WaitsRequest",
    "workloads": "workloads.request:WorkloadsRequest",
    "inference": "inference.request:InferenceRequest",
    "job": "job.request:JobRequest",
    "why": "alerts.request:WhyRequest",
    "nodes": "nodes.request:NodesRequest",
    "gpus": "gpus.request:GpusRequest",
    "card": "card.request:CardRequest",
    "health": "health.request:HealthRequest",
    "reliability": "reliability.request:ReliabilityRequest",
    "alerts": "alerts.request:AlertsRequest",
    "audit": "audit:AuditRequest",
    "rightsize": "rightsize.request:RightsizeRequest",
    "mig-plan": "mig_plan.request:MigPlanRequest",
    "whatif": "whatif.request:WhatifRequest",
    "backtest": "backtest.request:BacktestRequest",
    "impact": "impact.request:ImpactRequest",
    "store status": "store.request:StatusRequest",
    "doctor": "doctor.request:DoctorRequest",
}


def request_type(command: str) -> type[Request]:
    module, _, name = REQUESTS[command].partition(":")
    found: type[Request] = getattr(import_module(f"gputally.reports.{module}"), name)
    return found
