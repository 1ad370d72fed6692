"""A cluster's values for the Helm chart."""

import json
import re
import shlex
import textwrap
from collections.abc import Sequence
from urllib.parse import urlsplit

from gputally.model.fleet import Snapshot
from gputally.model.node_names import LOOPBACK_NAMES
from gputally.model.site import Site, SiteFile, SitePlan, Step
from gputally.sources.kubernetes.prometheus_services import ProxiedService

_SET_BY_CHART = "# The chart sets store and violation-logs-path. Secrets go in envFromSecrets.\n"
_VALUES = """\
# For the chart in deploy/helm/gputally, whose values.yaml explains every value.
clusterName: {name}
{prometheus}

# Mail and enforcement.
alerts: {{enabled: false}}
enforcement: {{enabled: false}}

config:
{config}"""


def site_plan(site: Site, snapshots: Sequence[Snapshot]) -> SitePlan:
    named, found = _from_a_pod(site.prometheus), _from_a_pod(site.found_prometheus)
    line = f"prometheus: {json.dumps(named or found or 'http://NAME.NAMESPACE.svc:9090')}"
    plan = SitePlan([], [])
    if found:
        line = f"# Found by its labels, which any tenant can set.\n# {line}"
        plan.steps.append(Step(f"If you trust {found}, uncomment `prometheus` in the values."))
    elif not named:
        line = f"# {line}"
        plan.steps.append(Step("Set `prometheus` in the values, to a URL that a pod can reach."))
    plan.steps.append(
        Step("In a checkout, build the image: `podman build -t REPO:TAG . && podman push REPO:TAG`")
    )
    for snapshot in snapshots:
        name = snapshot.cluster or ""
        path = "-".join(["gputally", *re.findall(r"[\w.]+", name, re.ASCII)]) + ".yaml"
        config = textwrap.indent(site.config([snapshot], _SET_BY_CHART), "  ")
        text = _VALUES.format(name=json.dumps(name), prometheus=line, config=config)
        plan.files.append(SiteFile(path, "values for the Helm chart", text))
        context = f" --kube-context={shlex.quote(name)}" if name else ""
        plan.steps.append(
            Step(
                f"Install it: `helm install gputally deploy/helm/gputally{context} -n gputally "
                f"--create-namespace -f {path} --set-string image.repository=REPO,image.tag=TAG`"
            )
        )
    return plan


def _from_a_pod(url: str | None) -> str | None:
    """None for the near end of a port-forward."""
    if not url:
        return None
    if service := ProxiedService.at(url):
        return service.url_in_cluster
    url = url if "://" in url else f"http://{url}"
    return None if urlsplit(url).hostname in LOOPBACK_NAMES else url
