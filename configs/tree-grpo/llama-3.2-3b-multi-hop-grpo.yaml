extends: [llama-3.2-3b-multi-hop, _grpo]
