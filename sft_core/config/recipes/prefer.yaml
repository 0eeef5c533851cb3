# Teaches a chat model to give the answers that its pairs prefer, by DPO.
objective: preference

model:
  name: Qwen/Qwen2.5-7B-Instruct

data:
  path: trl-lib/ultrafeedback_binarized
  splits: {train: train, validation: test}
  max_length: 4096
  too_long: drop

lora:
  rank: 64
  alpha: 64
  dropout: 0
  modules: all-linear

train:
  epochs: 1
  batch_size: 32
  learning_rate: 5e-6
  extra:
    lr_scheduler_type: cosine
    warmup_steps: 0.1
    max_grad_norm: 1.0
    logging_steps: 10

demo:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    path: demo:preferences
    holdout: 0.12
  lora: {rank: 16, alpha: 32}
  train:
    max_steps: 30
    batch_size: 8
    learning_rate: 2e-4
    save_steps: 10
    extra: {lr_scheduler_type: linear}
