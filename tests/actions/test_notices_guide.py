"""The steps of the guide to notices that the demo cannot take, on a real Slurm and mail server."""

import yaml

from tests.manual import BLOCK, ROOT, commands_in

GUIDE = ROOT / "docs/guides/turn-on-notices.md"


def test_its_config_and_commands_warn_and_only_then_stop(on_slurm):
    scene = on_slurm
    blocks = [text for language, text in BLOCK.findall(GUIDE.read_text()) if language == "yaml"]
    servers = yaml.safe_load(scene.config())
    del servers["cancel-zero-gpu-jobs"]
    config = yaml.safe_load("".join(blocks)) | servers
    send, audit, enforce, _ = (words[1:] for words in commands_in(GUIDE) if words[0] == "gputally")

    def follow(words, minute):
        scene.set_clock(minute)
        outcome = scene.ask(*words, config=yaml.safe_dump(config))
        # The jobs that other tests ran on this cluster have no samples here, which is status 3.
        assert outcome.status == 0 or "has no GPU samples" in outcome.stderr, outcome.stderr
        return outcome

    def actions():
        rows = sorted(follow(audit, 0).rows("actions"), key=lambda row: row["at"])
        return [row["action"] for row in rows if row["action"] != "copy"]

    job = scene.start(0)
    follow(send, 10)
    assert scene.mails() == []
    follow(enforce, 61)
    follow(enforce, 125)
    assert (actions(), scene.runs(job)) == (["warning", "would-stop"], True)

    del config["cancel-zero-gpu-jobs"]["do_not_cancel"]
    follow(enforce, 130)
    follow(enforce, 195)
    assert ("cancel" in actions(), scene.runs(job)) == (True, False)
