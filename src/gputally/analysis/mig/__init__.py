"""Which cards to partition: the demand, the solver, and a replay of the queue."""
