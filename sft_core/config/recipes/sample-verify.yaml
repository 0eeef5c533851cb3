# Makes a verifier from problems alone: small models write solutions, the final answers label them,
# and cot-verify's training follows. The data is made as VeriThinker's was.
extends: cot-verify

data:
  path: open-r1/OpenR1-Math-220k
  config: all
  sample:
    models:
      - Qwen/Qwen2.5-0.5B-Instruct
      - Qwen/Qwen2.5-1.5B-Instruct
      - Qwen/Qwen2.5-7B-Instruct
      - Qwen/Qwen2.5-Math-1.5B-Instruct
      - Qwen/Qwen2.5-Math-7B-Instruct
    samples: 1
    max_tokens: 3072
    temperature: 0.7
    keep: mixed
    per_problem: 2
    # At this size, use vLLM. Its pins would break sft's, so give it an environment of its own:
    #   python3 -m venv ~/vllm && ~/vllm/bin/pip install vllm
    # serve: ~/vllm/bin/vllm serve {model} --host 127.0.0.1 --port {port} --data-parallel-size {gpus}

# A toy task, at which a 135M model finds checking easier than solving.
demo:
  data:
    path: demo:problems
    sample:
      models: [HuggingFaceTB/SmolLM2-135M-Instruct]
      samples: 8
      per_problem: null
      system: Answer briefly.
      instruction: ""
      prefill: The answer is
      temperature: 1.0
      top_p: 1
      top_k: 50
      max_tokens: 6
      stop: ["."]
    holdout: 0.45
    balance: none
    prompt_template: "{{ question }}\n{{ solution }}\nIs that right?"
    responses: ["No", "Yes"]
  train:
    max_steps: 90
    batch_size: 16
  validation:
    max_rows: null
