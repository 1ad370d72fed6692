"""The real sacct, with the clock of running jobs stopped, so that two tools get the same rows.

BENCH_NOW is the instant. With BENCH_SUMMARY, a completed job without a summary gets that one.
"""

import os
import shutil
import subprocess
import sys


def main(arguments: list[str]) -> None:
    real = shutil.which("sacct", path=os.environ["PATH"].partition(":")[2])
    text = subprocess.check_output([real, *arguments], text=True)
    if "-o" not in arguments:
        sys.stdout.write(text)
        return
    names = arguments[arguments.index("-o") + 1].lower().split(",")
    delimiter = next((a.partition("=")[2] for a in arguments if a.startswith("--delimiter=")), "|")
    for line in text.splitlines():
        row = dict(zip(names, line.split(delimiter), strict=True))
        if row["state"] == "RUNNING":
            row["elapsedraw"] = int(os.environ["BENCH_NOW"]) - int(row["start"])
            if "cputimeraw" in row:
                row["cputimeraw"] = row["elapsedraw"] * int(row["ncpus"])
        elif row["state"] == "COMPLETED" and not row["admincomment"].startswith("JS1:H4s"):
            row["admincomment"] = os.environ.get("BENCH_SUMMARY", row["admincomment"])
        print(delimiter.join(map(str, row.values())))


if __name__ == "__main__":
    main(sys.argv[1:])
