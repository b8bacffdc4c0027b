import pytest

from harness import assert_refused_before_training, like


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ("{'image': x, 'label': y}", "a sample must be (inputs, target), not a dict"),
        ("(x, y, 1.0)", "not a tuple of 3"),
        ("x[:2]", "not a Tensor"),
        ("(zoo.Features(x, [], []), y)", "define collate()"),
        ("(x[: 1 + n % 2], y)", "define collate()"),
    ],
)
def test_samples_that_torch_cannot_collate_are_refused_in_a_sentence(own, sample, message):
    samples = f"""
        def samples(self, split):
            return [{sample} for n, (x, y) in enumerate(zoo.points(split))]
    """
    assert_refused_before_training(own(like("Plain", samples))(status=2), message)


def test_a_collate_that_gives_a_dict_of_two_is_refused(own):
    collate = "def collate(self, samples): return {'x': 0, 'y': 1}"
    done = own(like("Plain", collate))(status=2)
    assert_refused_before_training(done, "collate() must give (inputs, targets), not a dict")
