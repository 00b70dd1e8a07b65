"""Ctrl-C and exit for a `tf.numpy_function` of your own: the names of `replay_core.interrupts`."""

from replay_core.interrupts import arm, gated, interruptibly, is_exiting, signalled_since

__all__ = ["arm", "gated", "interruptibly", "is_exiting", "signalled_since"]
