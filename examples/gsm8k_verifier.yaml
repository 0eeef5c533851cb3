# A verifier of grade-school solutions, which takes about two hours on two cores. At this size it
# does not clearly beat the blind baseline, so the gate refuses it: see docs/performance.md.
#
#   sft run examples/gsm8k_verifier.yaml --data gsm8k_graded.jsonl
#
# The data is `example_model_solutions.jsonl` of OpenAI's grade-school-math (MIT), with a row for
# each solution: its `question`, `solution` and `label`, and in `solver` the model that wrote it.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: bfloat16

data:
  path: gsm8k_graded.jsonl
  columns: {generator: solver}  # So that telling the four solvers apart earns nothing.
  holdout: 0.32
  balance: train
  junk: 0.1
  prompt_template: "{{ question }}\n\nSolution:\n{{ solution }}\n\nIs this solution correct?"
  responses: ["No", "Yes"]
  train_on: choice

lora: {rank: 32, alpha: 32}

train:
  epochs: 3
  batch_size: 16
  learning_rate: 5e-4
  save_minutes: 5
  extra: {lr_scheduler_type: linear, warmup_steps: 0.05, weight_decay: 0.01}

validation:
  precision: 0.6

gate:
  min: {blind_gain_low: 0}
  max: {probes.junk: 0.05}
