"""The ranks exchange a bad step's reports in a short form, which must merge as the whole ones would."""

import random

from nanguard import Counts
from nanguard._core.reports import RankReport, agree, exchange

from harness.many_ranks import simulate


def exchanged(reports):
    run, size = simulate(len(reports), lambda ranks: agree(exchange(ranks, reports[ranks.rank]), True))
    return run(), size


def random_report(rank, rng, spread):
    """Its gradients are whole, sharded or both, and the copies of one shard may differ."""
    shards = {"whole": None, "hybrid": rank % 2, "sharded": rank, "mesh": (None, rank // 2)}
    names = [(f"{kind}{n}", shard) for n in range(2) for kind, shard in shards.items() if kind in spread]
    bad = {key: Counts(rng.randint(1, 2), rng.randint(0, 1)) for key in names if rng.random() < 0.8}
    bad = rng.choice([{}, bad, dict.fromkeys(names, Counts(nan=4))])
    return RankReport(
        bad,
        squares={(rank, False): rng.random()},
        gradients=8,
        is_before_clipping=bool(bad) and rng.random() < 0.1,
        loss=Counts(nan=int(rng.random() < 0.05)),
        discarded=RankReport({("earlier", None): Counts(nan=1)}) if rng.random() < 0.1 else None,
    )


def test_the_verdict_is_that_of_the_whole_reports():
    rng = random.Random(0)
    for _ in range(150):
        spread = rng.sample(["whole", "hybrid", "sharded", "mesh"], rng.randint(1, 2))
        reports = [random_report(rank, rng, spread) for rank in range(rng.choice([2, 4, 5]))]
        found, expected = exchanged(reports)[0], agree(dict(enumerate(reports)), True)
        assert (found, list(found.parameters)) == (expected, list(expected.parameters))


def test_counts_that_all_ranks_share_are_sent_once():
    def shards(ranks):
        return [RankReport({(f"layer{n}", rank): Counts(nan=9) for n in range(300)}) for rank in range(ranks)]

    (_, few), (report, many) = exchanged(shards(2)), exchanged(shards(32))
    assert report.parameters["layer299"] == Counts(nan=9 * 32)
    assert (many - few) / 30 < 600 < few / 10
