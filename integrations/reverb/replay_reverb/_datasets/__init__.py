"""The tf.data datasets. Only `reader` does without TensorFlow.

`table_dataset` is the public classes' base. It is a `pipeline` over the `ops`, which poll a `reader`. `patches` and
`interleave` are what `install` puts into tf.data, and `graph` has all that we know of TensorFlow's private attributes.
"""
