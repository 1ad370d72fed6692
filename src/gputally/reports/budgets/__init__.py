"""`budgets`: what each has spent, and where it is heading."""

NOTICE_KIND = "budget"  # In the audit log, and for a webhook's `rules`.
