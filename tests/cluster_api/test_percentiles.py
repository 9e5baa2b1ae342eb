import pytest

from cluster_api.percentiles import Percentiles, percentile


def test_percentiles_interpolate_between_the_sorted_values():
    assert vars(Percentiles.of([10.0, 0.0])) == pytest.approx(
        {"p50": 5, "p90": 9, "p99": 9.9, "max": 10}
    )


def test_an_empty_sample_has_no_percentile():
    assert percentile([], 50) is None
    assert Percentiles.of([]) == Percentiles(0, 0, 0, 0)
