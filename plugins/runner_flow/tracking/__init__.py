"""`runner track`: follow points through a clip, by chaining its optical flow."""

from runner_flow.tracking.command import track as track
