"""What one would write with OpenCV in place of `runner flow`: DIS, with .flo, PNG and MP4 output.

python benchmarks/speed/dis_script.py CLIP FOLDER
"""

import sys
from pathlib import Path

import cv2
import numpy as np

FULL_COLOUR = 20  # pixels


def colour(flow: np.ndarray) -> np.ndarray:
    length, angle = cv2.cartToPolar(flow[..., 0], flow[..., 1], angleInDegrees=True)
    hue = cv2.convertScaleAbs(angle, alpha=0.5)
    saturation = cv2.convertScaleAbs(length, alpha=255 / FULL_COLOUR)
    return cv2.cvtColor(cv2.merge([hue, saturation, np.full_like(hue, 255)]), cv2.COLOR_HSV2BGR)


def main(clip: str, folder: str) -> None:
    Path(folder).mkdir(exist_ok=True)
    capture = cv2.VideoCapture(clip)
    previous = cv2.cvtColor(capture.read()[1], cv2.COLOR_BGR2GRAY)
    codec, rate = cv2.VideoWriter.fourcc(*"mp4v"), capture.get(cv2.CAP_PROP_FPS)
    video = cv2.VideoWriter(f"{folder}/flow.mp4", codec, rate, previous.shape[::-1])
    method = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    number = 0
    while (frame := capture.read()[1]) is not None:
        grey = cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY)
        flow = method.calc(previous, grey, None)
        image = colour(flow)
        cv2.writeOpticalFlow(f"{folder}/{number:06d}.flo", flow)
        cv2.imwrite(f"{folder}/{number:06d}.png", image)
        video.write(image)
        previous, number = grey, number + 1
    video.release()


if __name__ == "__main__":
    main(*sys.argv[1:])
