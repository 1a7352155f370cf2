import pytest

from tests.tune.hosted import Workers


@pytest.fixture
def workers(tmp_path):
    made = []

    def make(trainable, **changes):
        made.append(Workers(tmp_path, trainable, **changes))
        return made[-1]

    yield make
    for host in (host for pair in made for host in pair.hosts):
        host.close()
