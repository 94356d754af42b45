"""tritonclient's requests, from dicts of arrays."""

from tritonclient.utils import np_to_triton_dtype


def inputs_for(protocol, feed, **options):
    return [
        protocol.InferInput(name, [*array.shape], np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, **options)
        for name, array in feed.items()
    ]
