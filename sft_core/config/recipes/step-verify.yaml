# Teaches a model to name a solution's first wrong step. The layout and the training follow
# RLHFlow's process reward model. The base model and the data are those of ProcessBench's baseline.
objective: steps

model:
  name: Qwen/Qwen2.5-Math-7B-Instruct

data:
  path:
    - https://github.com/openai/prm800k/raw/main/prm800k/data/phase1_train.jsonl
    - https://github.com/openai/prm800k/raw/main/prm800k/data/phase2_train.jsonl
  prompt_template: "{{ question }}\n\n{{ solution }}"
  responses: ["-", "+"]
  holdout: 0.05
  balance: train
  max_length: 4096

lora:
  rank: 0

train:
  epochs: 1
  batch_size: 32
  learning_rate: 2e-6
  zero_stage: 3
  extra:
    lr_scheduler_type: cosine
    warmup_steps: 0.05
    max_grad_norm: 1.0
    logging_steps: 10

# A toy task: a step of a short story problem takes the wrong operation.
demo:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    path: demo:steps
    holdout: 0.15
  lora: {rank: 16, alpha: 32, dropout: 0, modules: all-linear}
  train:
    max_steps: 120
    batch_size: 8
    learning_rate: 1e-3
    save_steps: 40
    zero_stage: 2
    extra: {lr_scheduler_type: linear}
