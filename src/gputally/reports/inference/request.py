from typing import Annotated

from gputally.dataset.base import Dataset
from gputally.model.report import Report
from gputally.reports.request import Names, Option, Owners, Request


class InferenceRequest(Request, frozen=True):
    """Model servers: cost per million tokens, and the replicas that they need.

    It reads the metrics of vLLM, SGLang, TGI, NIM, Triton and llama.cpp.

    \b
    gputally inference --since 7d
    gputally inference --group ml --timeline
    """

    group: Annotated[Names, Option("Only this namespace or account.", "GROUP", short="n")] = ()
    owner: Owners = ()
    timeline: Annotated[bool, Option("Add each server's load and replicas over time.")] = False

    def answer(self, data: Dataset) -> Report:
        from gputally.reports.inference.report import inference_report

        return inference_report(data, self)
