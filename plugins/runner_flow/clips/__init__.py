"""`runner flow`: the optical flow of a video, a folder of frames or a pair of images."""

from runner_flow.clips.command import flow as flow
