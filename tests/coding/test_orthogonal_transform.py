import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stegacli.coding.orthogonal_transform import KeyedOrthogonalTransform
from stegacli.crypto.stream import KeyedStream

SECRETS = st.binary(min_size=32, max_size=32)


def create_transform(length, secret=bytes(32), label="a"):
    return KeyedOrthogonalTransform(KeyedStream(secret, label), length)


@given(SECRETS, st.integers(1, 3000))
def test_permutation_contains_every_index_once(secret, count):
    assert sorted(KeyedStream(secret, "a").draw_permutation(count)) == list(range(count))


@given(SECRETS, st.integers(1, 3000))
def test_transform_preserves_the_norm_and_is_invertible(secret, length):
    values = np.random.default_rng(length).normal(size=length).astype(np.float32)
    transform = create_transform(length, secret)
    transformed = transform.apply_forward(values)
    assert np.isclose(np.linalg.norm(transformed), np.linalg.norm(values), rtol=1e-4)
    assert np.allclose(transform.apply_inverse(transformed), values, atol=1e-4)


def test_transforms_with_different_secrets_or_labels_are_uncorrelated():
    impulse = np.eye(1, 4000, dtype=np.float32)[0]
    transforms = [
        create_transform(4000),
        create_transform(4000, label="b"),
        create_transform(4000, secret=b"x" * 32),
    ]
    responses = np.stack([transform.apply_forward(impulse) for transform in transforms])
    assert np.abs(responses @ responses.T - np.eye(3)).max() < 0.08
    assert np.abs(responses).max() < 0.1


def test_pair_transform_equals_two_separate_transforms():
    transform = create_transform(1009)
    values = np.random.default_rng(0).normal(size=(2, 3, 1009)).astype("f4")
    expected = transform.apply_forward(values).swapaxes(0, 1)[..., :50]
    np.testing.assert_allclose(transform.apply_forward_to_pair(*values, 50), expected, atol=1e-4)
