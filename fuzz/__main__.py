"""`python -m fuzz TARGET FOLDER [libFuzzer's options]` keeps its corpus and finds in FOLDER."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gputally"]):
    from fuzz.targets import TARGETS

    if len(sys.argv) < 3 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {', '.join(TARGETS)}")
    target, corpus = TARGETS[sys.argv[1]], Path(sys.argv[2], sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_text(seed)
        target.run(seed.encode())  # Modules that load on first use are instrumented only here.

options = ["-timeout=10", "-max_len=4096", f"-artifact_prefix={corpus}-", *sys.argv[3:]]
atheris.Setup([sys.argv[0], str(corpus), *options], target.run)
atheris.Fuzz()
