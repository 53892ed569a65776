from pathlib import Path

from setuptools import find_packages, setup

# Built-in plugins install as top-level packages; `plugins` itself is never one.
PLUGINS = {name: f"runner_{name}" for name in ("flow", "classify", "detect", "distill")}

EXTRAS = {
    "tensorboard": ["tensorboard>=2.16.2"],
    "plots": ["matplotlib>=3.8"],
    "optuna": ["optuna>=4.3"],
    "spring": ["h5py>=3.10"],
    "exr": ["OpenEXR>=3.5.0"],
    "detect": ["pycocotools>=2.0.8"],
    "hub": ["huggingface_hub>=0.23", "safetensors>=0.4.3"],
    "export": ["onnx>=1.17", "onnxscript>=0.3", "onnxruntime>=1.20", "safetensors>=0.4.3"],
}
EXTRAS["all"] = sorted({requirement for extra in EXTRAS.values() for requirement in extra})
# These are large, and few use them all.
EXTRAS["mlflow"] = ["mlflow>=3.19"]
EXTRAS["wandb"] = ["wandb>=0.32"]
EXTRAS["openvino"] = [*EXTRAS["export"], "openvino>=2026.5"]
EXTRAS["dev"] = [
    *EXTRAS["all"],
    "build",
    "hypothesis",
    "mypy~=2.5.0",
    "opencv-python-headless",
    "pytest",
    "pytest-xdist",
    "ruff~=0.17.8",
    "setuptools>=77",
    "types-colorama",
    "types-PyYAML",
    "types-tqdm",
]
# For the tests that train other libraries' models and data, in `make test-libraries`.
EXTRAS["test-libraries"] = [
    *EXTRAS["mlflow"],
    *EXTRAS["wandb"],
    *EXTRAS["openvino"],
    "attrs",
    "datasets~=5.2",
    "ipykernel",
    "ipywidgets",
    "nbclient",
    "pydantic",
    "torchmetrics~=1.9",
    "transformers~=5.27",
    "webdataset~=1.0",
]

setup(
    name="flownet-runner",
    version="0.1.0",
    description="A plugin-based PyTorch experiment runner, with FlowNet2 optical flow built in",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=[
        *find_packages(include=["runner", "runner.*"]),
        *find_packages("plugins", include=[f"{package}*" for package in PLUGINS.values()]),
    ],
    package_dir={"runner": "runner"}
    | {package: f"plugins/{package}" for package in PLUGINS.values()},
    package_data={"": ["py.typed", "*.pyi", "recipes/*", "weights/*.pth", "*.txt", "*.cfg"]},
    install_requires=[
        "torch>=2.6,<3",
        "numpy>=1.26",
        "tensorboardX>=2.6.4,<3",
        "tqdm>=4.66",
        "colorama>=0.4.6",
        "setproctitle>=1.3",
        "PyYAML>=6",
        "Pillow>=11",
        "docstring-parser>=0.16",
        "ftfy>=6.2",
        "lazy-loader>=0.4",
        "natsort>=8",
        "filelock>=3.30",  # before it, a killed run's data workers kept its lock
        "av>=17",
        "tifffile>=2025.1.10",
        "imagecodecs>=2024.12.30",
        "fsspec>=2025.9",
    ],
    extras_require=EXTRAS,
    entry_points={
        "console_scripts": ["runner = runner.cli:main"],
        "runner.plugins": [f"{name} = {package}" for name, package in PLUGINS.items()],
        # For a bare --help, which imports no plugin.
        "runner.commands": [
            "flow = runner_flow.clips.command:flow",
            "track = runner_flow.tracking.command:track",
            "convert = runner_flow.conversion:convert",
            "mask = runner_distill.command:mask",
        ],
    },
)
