model: mistralai/Mistral-Nemo-Instruct-2407
served-model-name: mistral
tokenizer-mode: mistral
enable-auto-tool-choice: true
tool-call-parser: mistral
