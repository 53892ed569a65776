import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from footage import Ruler, texture
from runner import UserError
from runner_flow.inference.pipeline import InferencePipeline
from runner_flow.inference.tiling import choose_tile_size, estimate_in_tiles
from runner_flow.models import RAFTSmall
from runner_flow.ops import CorrelationPyramid, OnDemandPyramid
from support import Constant, make_sintel, result


def moved(size, u, v):
    rows, columns = torch.meshgrid(*map(torch.arange, size), indexing="ij")
    frames = [torch.stack([columns - x, rows - y, rows]) for x, y in ((0, 0), (u, v))]
    return torch.stack(frames, 1)[None].float()


def test_scaled_flow_is_in_the_frames_pixels(register, cli):
    flow, _ = InferencePipeline(0.5).run(Constant(1.0, 1.0), torch.zeros(1, 3, 2, 21, 30))
    assert flow.shape == (1, 2, 21, 30)
    assert flow[0, :, 9, 9].tolist() == pytest.approx([2, 2.1])
    register("model", Constant)
    flags = "--model Constant --model_u 1.5 --model_v 2 --inference_scale 0.5 -nw 0"
    cli("--evaluate", flags, "--validation_dataset_root", make_sintel())
    assert result()["metrics"]["EPE"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("spread", [0.3, 5, 100])
def test_on_demand_correlation_matches_the_stored_volume(spread):
    torch.manual_seed(0)
    first, second = torch.randn(2, 2, 8, 19, 37)
    flow = spread * torch.randn(2, 2, 19, 37) + 3
    flow[0, :, 0, 0], flow[1, :, 5, 5] = torch.nan, torch.inf
    stored = CorrelationPyramid(first, second, 4).look_up(flow, 3)
    assert stored.any()
    assert torch.allclose(OnDemandPyramid(first, second, 4).look_up(flow, 3), stored, atol=1e-4)


@torch.no_grad()
def test_raft_runs_on_demand_and_from_an_initial_flow():
    torch.manual_seed(0)
    model, frames = RAFTSmall(2).eval(), torch.stack([texture((64, 72), n) for n in (0, 1)], 2)
    assert torch.allclose(model(frames, on_demand=True), model(frames), atol=1e-4)
    nn.init.zeros_(model.update_block.flow_head.conv2.weight)
    nn.init.zeros_(model.update_block.flow_head.conv2.bias)
    start = torch.tensor([12.0, -5.0]).view(1, 2, 1, 1).expand(1, 2, 64, 72)
    assert torch.allclose(model(frames, start), start)


@torch.no_grad()
def test_the_simplest_plan_that_fits_is_chosen_and_announced(capsys):
    def plan(height, width, budget):
        made = InferencePipeline(budget=budget).plan(model, 1, (height, width), torch.device("cpu"))
        return made, capsys.readouterr().out

    class Derived(RAFTSmall):
        def forward(self, frames):
            return super().forward(frames)

    model = RAFTSmall(1).eval()
    whole, output = plan(436, 1024, "auto")
    assert not (whole.on_demand or whole.tile or output)
    full_hd, output = plan(1080, 1920, "auto")
    assert full_hd.on_demand and not full_hd.tile and "on demand" in output
    tight, output = plan(2160, 3840, 2)
    assert tight.on_demand and f"tiles of {tight.tile[0]}×{tight.tile[1]}" in output
    with pytest.raises(UserError, match=r"needs at least 1\.1 GB"):
        plan(2160, 3840, 1)
    model = Derived(1).eval()
    older, _ = plan(1080, 1920, "auto")
    assert not older.on_demand and model.all_pairs_bytes(*older.tile) < 3.4e9


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(256**2, 10**7))
def test_a_tile_fits_the_frame_and_the_budget(height, width, max_pixels):
    tile = choose_tile_size((height, width), max_pixels)
    assert tile[0] <= height and tile[1] <= width and tile[0] * tile[1] <= max_pixels


def test_a_model_is_tiled_within_a_budget(ruler):
    flow, _ = InferencePipeline(budget=0.454).run(Ruler(), moved((600, 1000), 7, -3))
    assert len(ruler) > 4 and all(height * width < 300_000 for (height, width), _ in ruler)
    assert torch.allclose(flow, torch.tensor([7.0, -3.0]).view(2, 1, 1), atol=1e-3)


def test_tiles_follow_motion_that_is_longer_than_their_overlap():
    def short_sighted(pair, start):
        """A model that finds motion up to 10 pixels, and reads the zoom from the frame."""
        zoom = (pair[:, 0, 0, 9, 21] - pair[:, 0, 0, 9, 11]) / 10
        return ((pair[:, :2, 0] - pair[:, :2, 1]) / zoom).clamp(-10, 10)

    flow = estimate_in_tiles(short_sighted, moved((200, 400), 30, 0), None, (50, 100))
    assert torch.allclose(flow[0, 0, :, :290], torch.tensor(30.0), atol=0.1)


def test_tiles_that_disagree_leave_no_seam():
    def biased(pair, start):
        return Ruler()(pair) + 0.9 * (torch.rand(1, 2, 1, 1) - 0.5)

    torch.manual_seed(0)
    flow = estimate_in_tiles(biased, moved((300, 400), 0, 0), None, (120, 160))[..., 2:-2, 2:-2]
    assert flow.std() > 0.1
    # A difference of 0.9 at most, faded over 30 pixels, at twice the mean slope in the middle.
    assert max(flow.diff(dim=axis).abs().max() for axis in (2, 3)) <= 2 * 0.9 / 30


def test_memory_is_measured_on_larger_frames_if_small_ones_fail():
    class Deep(torch.nn.Module):
        def forward(self, frames):
            coarsest = torch.nn.functional.avg_pool2d(frames[:, :2, 0], 256)
            return torch.nn.functional.interpolate(coarsest, frames.shape[-2:])

    flow, _ = InferencePipeline(budget=4).run(Deep(), torch.ones(1, 3, 2, 256, 256))
    assert (flow == 1).all()
