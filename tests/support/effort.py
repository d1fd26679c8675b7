"""How many examples a costly property test tries."""

from hypothesis import settings


def fewer_examples(share):
    """Settings with this share of the profile's examples, so that a longer profile applies."""
    return settings(max_examples=max(1, round(share * settings().max_examples)))
