model: Qwen/Qwen2.5-VL-7B-Instruct
served-model-name: qwen-vl
limit-mm-per-prompt: {video: 0}
