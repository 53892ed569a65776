# Fine-tune NeuFlow v2's published weights on your own pairs:
#   runner --config flow/finetune-neuflow2 --training_dataset_root pairs.csv
# The weight decay is the authors'. They publish no fine-tuning schedule, so this has SEA-RAFT's.
extends: flow/finetune-sea-raft
model: NeuFlow2
optimizer_weight_decay: 1e-4
metrics: [EPE, Fl]
