import torch

from runner_flow.datasets import SyntheticFlow
from runner_flow.ops import warp


def fixed(**options):
    return SyntheticFlow(slot="validation_dataset", **options)


def brightness_error(frames, flow):
    """Return the median warping error, which occlusions do not affect."""
    return (warp(frames[None, :, 1], flow[None])[0] - frames[:, 0]).abs().mean(0).median()


def test_the_flow_is_exact_to_a_fraction_of_a_pixel():
    offsets = torch.tensor([(0, 0), (0.3, 0), (-0.3, 0), (0, 0.3), (0, -0.3)]).view(5, 2, 1, 1)
    errors = sum(
        torch.stack([brightness_error(frames, flow + offset) for offset in offsets])
        for frames, flow in fixed(length=20)
    )
    assert errors.argmin() == 0 and errors[0] / 20 < 2


def test_objects_have_their_own_flow():
    for (frames, flow), (_, behind) in zip(fixed(length=8), fixed(length=8, layers=0), strict=True):
        on_object = (flow - behind).norm(dim=0) > 2
        errors = [
            (warp(frames[None, :, 1], f[None])[0] - frames[:, 0]).abs() for f in (flow, behind)
        ]
        assert (
            on_object.any() and errors[0][:, on_object].median() < errors[1][:, on_object].median()
        )


def test_validation_is_fixed_by_its_seed_and_training_is_not():
    assert torch.equal(fixed()[0][0], fixed()[0][0])
    assert not torch.equal(fixed()[0][0], fixed(seed=1)[0][0])
    training = SyntheticFlow()
    assert not torch.equal(training[0][1], training[0][1])
    assert not torch.equal(training[0][1], fixed()[0][1])


def test_sizes_and_ranges():
    frames, flow = SyntheticFlow(crop_size=(1, 33), max_motion=0)[0]
    assert frames.shape == (3, 2, 1, 33) and 0 <= frames.min() <= frames.max() <= 255
    assert flow.shape == (2, 1, 33) and not flow.any()
    assert len(SyntheticFlow(length=3, replicates=2)) == 6
