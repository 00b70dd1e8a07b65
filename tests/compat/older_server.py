"""What today's client does about the features that a released server lacks. `make compat` runs this."""

import replay_core as rc


def test_a_later_count_reads_as_zero(other):
    info = other.serve(rc.Table("t", 10)).info("t")
    assert (info.leased, info.num_expired) == (0, 0)
