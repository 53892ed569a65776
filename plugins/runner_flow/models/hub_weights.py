"""The authors' weights of NeuFlow v2, SEA-RAFT and MEMFOF, each at a fixed revision."""

from typing import Any

from runner import Pretrained

_THINGS = ("FlyingThings3D/train",)
_CHAIRS_THINGS = ("FlyingChairs/train", *_THINGS)
_BENCHMARKS = ("Sintel", "KITTI 2015", "HD1K")
_NEUFLOW2_REPOSITORY = (
    "https://github.com/neufieldrobotics/NeuFlow_v2/raw/204b5e3744461d90303b9ff82caa7a1bb56a2ca2"
)


def _licence(name: str) -> str:
    return f"the authors', {name}; some of their training data is for research only"


def _on_hub(
    repository: str,
    revision: str,
    sha256: str,
    trained_on: tuple[str, ...],
    licence: str = "BSD-3-Clause",
    **settings: Any,
) -> Pretrained:
    url = f"hf://{repository}@{revision}/model.safetensors"
    return Pretrained(url, sha256, _licence(licence), trained_on, settings)


NEUFLOW2_WEIGHTS = {
    # The authors do not say what these were trained on, so the datasets of `sintel` are assumed.
    "mixed": _on_hub(
        "Study-is-happy/neuflow-v2",
        "79ae2f4589456d4d369aaef4955c7db5918c3436",
        "db63964dc403b3ddac1ed3283ab001e36232ac0c8b73b450be722bb398347e4c",
        (*_THINGS, *_BENCHMARKS),
        licence="Apache-2.0",
    ),
    "sintel": Pretrained(
        f"{_NEUFLOW2_REPOSITORY}/neuflow_sintel.pth",
        "9bc12c9ef8298e3cca08a33a04bf99b63dc989e16808daca0c10ac5be4291eb1",
        _licence("Apache-2.0"),
        (*_THINGS, *_BENCHMARKS),
    ),
    "things": Pretrained(
        f"{_NEUFLOW2_REPOSITORY}/neuflow_things.pth",
        "733d13b1b2202adefcc99bd1f0fceb89fc90da5479f9826fa3f17ff42c4bdbe0",
        _licence("Apache-2.0"),
        _THINGS,
    ),
}
SEA_RAFT_S_WEIGHTS = {
    "sintel": _on_hub(
        "MemorySlices/Tartan-C-T-TSKH432x960-S",
        "de21657a1519e5b14d2a9c10885ec369a8654c05",
        "9752a49fca0a3f33551d51fec7bc5bd87f93a155b1e9fadd803e8176f4edb423",
        (*_CHAIRS_THINGS, *_BENCHMARKS),
    ),
    "kitti": _on_hub(
        "MemorySlices/Tartan-C-T-TSKH-kitti432x960-S",
        "ea7e86f88712d5d36f8bc264f196fa0153c52ea1",
        "b607b2ca2e55b1eb5d184b3a39bae24fbd8187da73aa8033fe83c83e7f12ea69",
        (*_CHAIRS_THINGS, *_BENCHMARKS),
    ),
    "spring": _on_hub(
        "MemorySlices/Tartan-C-T-TSKH-spring540x960-S",
        "31b9b4b711bd2d0d0d38cb99d93ba144beb2dc92",
        "d6a75e47f2630ba6c354ce84a322e24c3d9def668a6956f340a054b9a3211908",
        (*_CHAIRS_THINGS, *_BENCHMARKS, "Spring"),
        inference_scale=0.5,
    ),
    "things": _on_hub(
        "MemorySlices/Tartan-C-T432x960-S",
        "a8173ddd35833392fae9465606430401a47e64ea",
        "",  # No checksum is published, so only the revision pins this file.
        _CHAIRS_THINGS,
    ),
}
SEA_RAFT_M_WEIGHTS = {
    "sintel": _on_hub(
        "MemorySlices/Tartan-C-T-TSKH432x960-M",
        "85a47dc9096cca6e907ef9100dc1847a19b26a2a",
        "83e4319d1029f414a342227db17f64089f21b7324da085122beb008aa9c4d0e5",
        (*_CHAIRS_THINGS, *_BENCHMARKS),
    ),
    "kitti": _on_hub(
        "MemorySlices/Tartan-C-T-TSKH-kitti432x960-M",
        "695dd3938858641b87d85b87d2e478004b4bdbbc",
        "9a2d2a9b9e788736c0f177a17edb8cfaa3a18542242dcaeaab3f41f957e4de5a",
        (*_CHAIRS_THINGS, *_BENCHMARKS),
    ),
    "spring": _on_hub(
        "MemorySlices/Tartan-C-T-TSKH-spring540x960-M",
        "eb97ef34ba5d856c3fa2cdcd073150c057ac8b69",
        "cb8cfbf14c5e0f6734b64add383708b7ff68cc6089a0007c67165d4761346102",
        (*_CHAIRS_THINGS, *_BENCHMARKS, "Spring"),
        inference_scale=0.5,
    ),
    "things": _on_hub(
        "MemorySlices/Tartan-C-T432x960-M",
        "0ab5da9ac5e6b9c174f420b876ae3d85449c07dd",
        "41f9a087377a4d3578e57e461cc07642a41dfe5fde992215d4d26288ddba27c7",
        _CHAIRS_THINGS,
    ),
}
MEMFOF_WEIGHTS = {
    "mixed": _on_hub(
        "egorchistov/optical-flow-MEMFOF-Tartan-T-TSKH",
        "6c6c9aa3ad64f93aee8efbc2f7a6e4535814ee96",
        "5e1388c0d6de309855959cc4d449dbfc57d6cd6e3a8af440365ab30e34367b78",
        (*_THINGS, *_BENCHMARKS),
    ),
    "sintel": _on_hub(
        "egorchistov/optical-flow-MEMFOF-Tartan-T-TSKH-sintel",
        "53575708ab235a6f75fdfe3c9d85218da4a6eaa4",
        "5f5dfcb7f66d222c06723ccee0148a3ffaa575d3901c8cb5065c2d239d03762e",
        (*_THINGS, *_BENCHMARKS),
        inference_scale=2.0,
        model_iterations=16,
    ),
    "kitti": _on_hub(
        "egorchistov/optical-flow-MEMFOF-Tartan-T-TSKH-kitti",
        "c5df484ef137ca2ab9759f3458474a525747ef4d",
        "747da9a7919da57c57862e56237ac149ad9995dfabe440055f14eb526d9918cd",
        (*_THINGS, *_BENCHMARKS),
        inference_scale=2.0,
    ),
    "spring": _on_hub(
        "egorchistov/optical-flow-MEMFOF-Tartan-T-TSKH-spring",
        "bd8e677a6bafce8872494bc880abc0a38b515657",
        "8ed2112222944e7eda3325b226dbc351a3a1c8a0453a982949bdc782de641419",
        (*_THINGS, *_BENCHMARKS, "Spring"),
    ),
}
