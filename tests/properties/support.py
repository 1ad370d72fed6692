from hypothesis import HealthCheck, Phase, settings


def examples(count):
    """`ask` keeps nothing between calls, so it may serve every example. Shrinking is too slow."""
    return settings(
        max_examples=count,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )


def rounded(value):
    """Sums that are taken in another order differ in their last digits."""
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [rounded(each) for each in value]
    return round(value + 1e-7, 4) if isinstance(value, float) else value
