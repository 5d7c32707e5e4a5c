import pytest

from small_runs import train_small, write_classes


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    return train_small(write_classes(root / "data"), root / "run", steps=1)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"count": 1e20}, TypeError, "count must be an integer"),
        ({"count": 10**20}, ValueError, "count is limited to 10,000,000"),
        ({"count": 0}, ValueError, "at least 1"),
        ({"count": 10**7}, ValueError, "need over 15 GB, and cpu has 8 GB"),
        ({"batch_size": 10**6}, ValueError, "batch_size is limited to 65,536"),
        ({"first": 2**32 - 1, "count": 2}, ValueError, "first is limited"),
        ({"guidance": 1e40}, ValueError, "±1000"),
    ],
)
def test_a_request_past_a_limit_is_refused_before_any_step(run, options, error, cause, monkeypatch):
    monkeypatch.setattr("dvdp.runs.sample_limits.machine_memory", lambda: 8 * 10**9)
    with pytest.raises(error, match=cause):
        run.sample(callback=pytest.fail, **options)


def test_the_limits_themselves_are_allowed(run):
    assert len(run.sample(1, first=2**32 - 1, batch_size=2**16, guidance=1000)) == 1
