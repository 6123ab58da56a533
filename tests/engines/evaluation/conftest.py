import pytest

from tests.chaos.sampling import IS_FULL_RUN, create_rng

AWS_SAMPLE_RATE = 0.05


def pytest_generate_tests(metafunc):
    if "sampled_engine" in metafunc.fixturenames:
        is_sampled = IS_FULL_RUN or create_rng(metafunc.function.__name__).random() < AWS_SAMPLE_RATE
        aws_parameters = [pytest.param("aws", marks=pytest.mark.aws)] if is_sampled else []
        metafunc.parametrize("sampled_engine", ["local", *aws_parameters], indirect=True)


@pytest.fixture
def sampled_engine(request):
    """Like `engine`, but only a seeded sample of the tests runs on moto, unless HANDRAIL_CHAOS=1.

    It is for tests whose kinds of records a test with `engine` already reads from DynamoDB.
    """
    return request.getfixturevalue(f"{request.param}_engine")
