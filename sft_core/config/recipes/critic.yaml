# Teaches a reasoning model to write a critique before its verdict. The data is made as ThinkPRM's
# was: a teacher critiques solutions of PRM800K, and what agrees with their step labels is kept.
objective: critic

model:
  name: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B

data:
  path: https://github.com/openai/prm800k/raw/main/prm800k/data/phase2_train.jsonl
  critiques:
    models: [Qwen/QwQ-32B-Preview]
    samples: 4
    max_problems: 2000
    temperature: 0.7
    max_tokens: 4096
    # At this size, use vLLM. Its pins would break sft's, so give it an environment of its own:
    #   python3 -m venv ~/vllm && ~/vllm/bin/pip install vllm
    # serve: ~/vllm/bin/vllm serve {model} --host 127.0.0.1 --port {port} --tensor-parallel-size {gpus}
  prompt_template: "## Question:\n{{ question }}\n\n## Proposed Solution:\n{{ solution }}"
  holdout: 0.05
  balance: train
  max_length: 6144

lora:
  rank: 32
  alpha: 16
  dropout: 0
  modules: all-linear

train:
  epochs: 3
  batch_size: 16
  learning_rate: 4e-4
  extra:
    lr_scheduler_type: cosine
    warmup_steps: 0.05
    max_grad_norm: 1.0
    logging_steps: 10

validation:
  max_rows: 2000  # Each takes a critique from both models.

# The toy task of step-verify. No small model can teach it, so its rows come with critiques.
demo:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    path: demo:critiques
    critiques: null
    prompt_template: "{{ question }}\n\n{{ solution }}"
    holdout: 0.15
  lora: {rank: 16, alpha: 32}
  train:
    max_steps: 80
    batch_size: 4
    learning_rate: 1e-3
    save_steps: 40
    extra: {lr_scheduler_type: linear}
  validation:
    max_rows: 80
    critique_tokens: 80  # The untrained model runs on until it is cut off.
