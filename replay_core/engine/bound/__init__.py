"""Small calls that repeat. Each is checked and planned once, and then takes only its kernels.

An embedded client makes them outside the gate, so each makes its change in one kernel. One that meets anything unusual,
or would have to wait, changes nothing and returns None. The caller then goes the general way, which converts, waits and
finds the right error.
"""
