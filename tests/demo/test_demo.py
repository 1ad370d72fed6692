def test_each_report_is_there_and_says_that_it_is_simulated(gputally):
    outcome = gputally("demo", "--no-serve")
    assert (outcome.status, outcome.stdout.count("SIMULATED")) == (0, 3)
    assert "8 of 31 GPUs free (16 allocated, 3 stranded, 4 unavailable)" in outcome.stdout
    assert "5 findings for 1 owner" in outcome.stdout
