# Teaches a base model to hold a conversation, by training every weight. Follows ChatLM.
model:
  name: tiiuae/falcon-rw-1b

data:
  path: ayoolaolafenwa/sft-data
  splits: {train: train, validation: test}
  train_on: all
  max_length: 2048
  too_long: cut

lora:
  rank: 0

train:
  epochs: 1
  batch_size: 8
  learning_rate: 9.65e-6
  save_steps: 1000
  extra:
    lr_scheduler_type: cosine
    adam_beta1: 0.9
    adam_beta2: 0.95
    weight_decay: 0.05
    max_grad_norm: 0
    tf32: true
    logging_steps: 10

demo:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    path: demo:conversations
  train:
    max_steps: 30
    learning_rate: 1e-4
  validation:
    max_rows: 200
