"""Which cards are sick. `examination.Examination` takes chunks of readings and gives findings."""
