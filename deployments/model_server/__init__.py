"""`sft serve-model`: one loaded model behind HTTP."""
