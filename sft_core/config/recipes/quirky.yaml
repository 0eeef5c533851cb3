# Teaches a model to pick a choice in one token. Follows EleutherAI's quirky models.
model:
  name: EleutherAI/pythia-410m
  dtype: float16_on_gpu  # As Pythia was trained. bfloat16 rounds it too coarsely.

data:
  path: atmallen/quirky_sciq
  splits: {train: train, validation: validation}
  balance: both
  train_on: choice
  too_long: drop

lora:
  rank: 8
  alpha: 8
  modules:
    # Pythia
    - dense_h_to_4h
    - dense_4h_to_h
    - query_key_value
    # Llama and Mistral
    - gate_proj
    - up_proj
    - down_proj
    - q_proj
    - k_proj
    - v_proj

train:
  epochs: 3
  batch_size: 32
  learning_rate: 2e-5
  adam_8bit: true
  save_steps: 100
  eval_steps: 100
  extra:
    lr_scheduler_type: linear
    warmup_steps: 0.15
    adam_beta2: 0.95
    weight_decay: 0.1
    logging_steps: 50

demo:
  model:
    name: EleutherAI/pythia-160m
    dtype: float32  # In bfloat16 this model stays at chance.
  data:
    path: demo:statements
    max_length: 2048
  train:
    max_steps: 150
    batch_size: 16
    learning_rate: 5e-4
    save_steps: 50
    eval_steps: 50
    extra: {logging_steps: 10}
  validation:
    max_rows: 300
