#!/usr/bin/env bash
# Trains TinyFlow's `video` weights from its `scenes` weights, in 70 minutes on two CPU cores.
# Run it in the repository's root, with photos in ./textures. The result is in work/video-2.
set -euo pipefail

train() {
    OMP_NUM_THREADS=1 torchrun --nproc_per_node 2 -m runner --plugin benchmarks/replayed_scenes.py \
        --model TinyFlow --model_design video --loss RobustLoss --loss_gamma 0.85 \
        --optimizer ConvMuon --optimizer_weight_decay 0.02 --no_bias_decay --gradient_clip 1 \
        --scheduler WarmupCosine --batch_size 4 --number_workers 0 --amp bf16 --skip_validation \
        --training_dataset ReplayedScenes --training_dataset_uses 5 --training_dataset_length 4000 \
        --training_dataset_scenes footage --training_dataset_textures textures \
        --log_frequency 100 "$@"
}

# First only the new layers learn.
train --save work/video-1 --part_weights plugins/runner_flow/weights/tinyflow-scenes.pth \
    --freeze 'full.to_*' full.coarser full.searcher full.polisher full.edges full.shares \
    --total_steps 3000 --optimizer_lr 4e-3 --scheduler_warmup 0.02 --crop_size 288 384 \
    --training_dataset_max_motion 176 --training_dataset_layers 6 "$@"

# Then all of them do. At a higher rate, such small batches make the old layers worse.
train --save work/video-2 --weights work/video-1/TinyFlow_checkpoint.pth.tar \
    --lr_scale 'full.*=0.06' 'full.*_selector*=1' \
    --total_steps 3500 --optimizer_lr 2e-3 --scheduler_warmup 0.04 --crop_size 320 448 \
    --training_dataset_max_motion 192 --training_dataset_layers 7 --training_dataset_seed 1 "$@"
