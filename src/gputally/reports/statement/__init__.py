"""`statement`: what each group owes for a month."""
