"""The messages inside a `TableInfo`."""

from replay_reverb.cc._build import build

_classes = build(
    __name__,
    {
        "KeyDistributionOptions": {
            1: "fifo bool distribution",
            2: "uniform bool distribution",
            3: "prioritized KeyDistributionOptions.Prioritized distribution",
            4: "heap KeyDistributionOptions.Heap distribution",
            6: "lifo bool distribution",
            7: "is_deterministic bool",
        },
        "KeyDistributionOptions.Prioritized": {1: "priority_exponent double"},
        "KeyDistributionOptions.Heap": {1: "min_heap bool"},
        "RateLimiterCallStats": {2: "completed int64"},
        "RateLimiterInfo": {
            1: "samples_per_insert double",
            2: "min_diff double",
            3: "max_diff double",
            4: "min_size_to_sample int64",
            5: "insert_stats RateLimiterCallStats",
            6: "sample_stats RateLimiterCallStats",
        },
        "TableWorkerTime": {
            1: "running_ms int64",
            2: "sampling_ms int64",
            3: "inserting_ms int64",
            4: "sleeping_ms int64",
            5: "waiting_for_sampling_ms int64",
            6: "waiting_for_inserts_ms int64",
        },
    },
)

KeyDistributionOptions = _classes["KeyDistributionOptions"]
RateLimiterCallStats = _classes["RateLimiterCallStats"]
RateLimiterInfo = _classes["RateLimiterInfo"]
TableWorkerTime = _classes["TableWorkerTime"]
