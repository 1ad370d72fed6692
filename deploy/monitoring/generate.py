"""Writes the chart's files/. With --check it only fails if one is out of date."""

import json
import sys
from pathlib import Path

import yaml
from dashboards import DASHBOARDS
from rules import GROUPS

DEPLOY = Path(__file__).parents[1]
FILES = DEPLOY / "helm/gputally/files"

texts = {
    "enforcement.yaml": (DEPLOY / "rbac/enforcement.yaml").read_text(),
    "rules.yaml": "# Made by deploy/monitoring/generate.py.\n"
    + yaml.safe_dump(GROUPS, sort_keys=False, width=100),
} | {f"dashboards/{k}.json": json.dumps(v, indent=1) + "\n" for k, v in DASHBOARDS.items()}

for name, text in texts.items():
    if "--check" not in sys.argv:
        (FILES / name).write_text(text)
    elif (FILES / name).read_text() != text:
        sys.exit(f"{FILES / name} is out of date. Run deploy/monitoring/generate.py.")
