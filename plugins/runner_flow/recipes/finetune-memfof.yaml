# Fine-tune MEMFOF's published weights on your own pairs:
#   runner --config flow/finetune-memfof --training_dataset_root pairs.csv
# A pair gets the frame before it from the pair that ends in its first frame. Pairs that are also
# listed in reverse, with their flow, train the backward flow too. The schedule is SEA-RAFT's.
extends: flow/finetune-sea-raft
model: MEMFOF
batch_size: 1
accumulate: 4
