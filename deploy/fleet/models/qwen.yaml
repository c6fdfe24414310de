model: Qwen/Qwen2.5-7B-Instruct
served-model-name: qwen
enable-auto-tool-choice: true
tool-call-parser: hermes
