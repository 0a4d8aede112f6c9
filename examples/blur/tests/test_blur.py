from mechkit import get_mechanism
from mechkit.testing import parametrize_with_checks


# Looking it up by name tests the entry point too.
@parametrize_with_checks([get_mechanism("blur")])
def test_laws(subject, check):
    check(subject)
