# Teaches a reasoning model to judge a worked solution. Follows VeriThinker.
schedule:
  cron: "0 2 * * *"

model:
  name: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B

data:
  path: Zigeng/CoT-Verification-340k
  verdict: true
  holdout: 0.02
  balance: train
  train_on: response
  max_length: 5000
  too_long: drop

lora:
  rank: 256
  alpha: 512
  dropout: 0.05
  modules: [q_proj, k_proj, v_proj, o_proj]

train:
  epochs: 2
  batch_size: 64
  learning_rate: 3e-5
  save_steps: 200
  extra:
    lr_scheduler_type: cosine
    warmup_steps: 0.05
    weight_decay: 0.01
    max_grad_norm: 1.0
    logging_steps: 10

demo:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    path: demo:solutions
    holdout: 0.1
    max_length: 2048
  lora: {rank: 16, alpha: 32, dropout: 0}
  train:
    max_steps: 160
    batch_size: 8
    learning_rate: 1e-3
    save_steps: 40
    extra: {lr_scheduler_type: linear}
  validation:
    max_rows: 300
